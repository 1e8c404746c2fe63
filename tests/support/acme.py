"""A plugin whose runtime has no trap: the only sign of it is a flag in its framework."""

FILES = {
    "acme_framework.py": "running = False\ndef start():\n    global running\n    running = True\n",
    "lazyaccel_plugins/acme.py": """
import lazyaccel

class Acme(lazyaccel.Backend):
    name = "acme"
    masks = ("ACME_DEVICES",)

    def scan(self, details):
        return lazyaccel.Inventory("available", devices=(lazyaccel.Device("acme"),))

    def signs(self, process):
        if running := process.flag("acme_framework", "running"):
            return lazyaccel.Sign("started" if running is True else running, "Its flag is set.")

    def start(self):
        import acme_framework
        acme_framework.start()

BACKEND = Acme()
""",
}
