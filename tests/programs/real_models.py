"""Loads real models as their manuals do, and runs them in forked workers. It prints JSON.

Start it with `lazyaccel run`.
"""

import multiprocessing
import sys

import datasets
import timm
import torch
from prelude import show
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer, pipeline

import lazyaccel

EMBEDDER, CLASSIFIER, RESNET = sys.argv[1:]

embedder = SentenceTransformer(EMBEDDER)
classifier = pipeline("text-classification", CLASSIFIER)
tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
encoder = AutoModel.from_pretrained(EMBEDDER).to("cuda").half().eval()
resnet = timm.create_model(RESNET, pretrained=True).cuda().eval()


def embed(text):
    vector = embedder.encode(text, convert_to_tensor=True)
    return f"{vector.device} {len(vector)}"


def classify(text):
    return f"{classifier.model.device} {sorted(classifier(text)[0])}"


def encode(text):
    states = encoder(**tokenizer(text, return_tensors="pt").to("cuda")).last_hidden_state
    return f"{states.device} {states.dtype}"


def recognize(_):
    scores = resnet(torch.zeros(1, 3, 32, 32, device="cuda"))
    return f"{scores.device} {scores.shape[1]}"


def use_all(text):
    return [use(text) for use in (embed, classify, encode, recognize)]


with multiprocessing.get_context("fork").Pool(1) as pool:
    pooled = pool.apply(use_all, ["a"])
rows = datasets.Dataset.from_dict({"text": ["a", "b"]})
rows = rows.map(lambda row: {"answer": embed(row["text"])}, num_proc=2)
show({"pool": pooled, "map": list(rows["answer"]), "is_safe": lazyaccel.is_fork_safe()})
