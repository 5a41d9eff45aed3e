"""`ortkiln devices`"""

from __future__ import annotations

from dataclasses import asdict

from ortkiln.cli.arguments import Json
from ortkiln.cli.output import print_json, print_table, say
from ortkiln.tools.devices import Device
from ortkiln.tools.devices import devices as list_devices


def devices(json: Json = False) -> None:
    """List the usable devices, and say what the other back ends need."""
    found = list_devices()
    if json:
        print_json(list(map(asdict, found)))
        return
    print_table(["Back end", "device_id", "Device", "Target"], (_row(device) for device in found if device.usable))
    for device in found:
        if not device.usable:
            subject = f"{device.backend} device {device.device_id}, {device.name}," if device.name else device.backend
            say(f"{subject} is not usable: {device.problem}")


def _row(device: Device) -> list[object]:
    name = f"{device.name}; software, for tests only" if device.is_software else device.name
    return [device.backend, device.device_id, name, device.target or ""]
