"""An embedding service that fails under `gunicorn --preload`. `lazyaccel run` cures it.

pip install gunicorn sentence-transformers
lazyaccel run gunicorn --preload --workers 2 examples.service:application
curl localhost:8000 --data "Some text"
"""

import json

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")  # It takes the GPU.


def application(environ, start_response):
    embedding = model.encode(environ["wsgi.input"].read().decode())
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"device": str(model.device), "embedding": embedding.tolist()}).encode()]
