import ctypes
import os

from lazyaccel import Backend, Device, InitError, Inventory, Sign

MASK = "ACME_VISIBLE_DEVICES"


class Acme(Backend):
    name = "acme"
    packages = {"torch": "torch_acme"}  # torch is built for acme if torch_acme is installed
    masks = (MASK,)

    def scan(self, details):
        dev = os.environ.get("LAZYACCEL_ROOT", "") + "/dev"
        nodes = [f"{dev}/acme{n}" for n in range(16) if os.path.exists(f"{dev}/acme{n}")]
        usable = [node for node in nodes if os.access(node, os.R_OK | os.W_OK)]
        if not nodes:
            return Inventory("absent", "no Acme card was found")
        if not usable:
            return Inventory("denied", "this process may not open /dev/acme*")
        card = Device("acme", kind="accelerator", name="Acme One")
        return Inventory("available", devices=(card,) * len(usable))

    def select(self, inventory):
        if (mask := os.environ.get(MASK)) is None:
            return super().select(inventory)
        shown = [n for n in range(len(inventory.devices)) if str(n) in mask.split(",")]
        return inventory.showing(shown, f"{MASK}={mask!r} leaves {len(shown)}")

    def restrict(self, devices):
        wanted = {device.index for device in devices}
        every = self.select(self.scan(details=False)).devices
        return {MASK: ",".join(str(n) for n, each in enumerate(every) if each.index in wanted)}

    def signs(self, process):
        for path in process.libraries("libacme.so"):
            if process.handle(path).acmeIsInitialized():
                return Sign("started", "libacme says that it is initialized.")
        return None

    def start(self):
        if code := ctypes.CDLL("libacme.so.1").acmeInit():
            raise InitError(f"acmeInit failed with error {code}")


BACKEND = Acme()
