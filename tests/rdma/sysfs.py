"""A made-up /sys and /dev."""

GID = "fe80:0000:0000:0000:0000:0000:0000:0001"
NO_GID = ":".join(["0000"] * 8)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def add_pci_device(root, place, numa_node=0):
    folder = root / "sys/devices" / place
    write(folder / "numa_node", numa_node)
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / folder.name).symlink_to(folder)
    return folder


def add_card(
    root, name, place=None, numa_node=0, state="4: ACTIVE", rate=400, gid=GID, verbs=True, node=True
):
    folder, number = root / "sys/class/infiniband" / name, len([*root.glob("sys/class/infiniband/*")])
    files = {
        "state": state,
        "link_layer": "Ethernet",
        "rate": f"{rate} Gb/sec",
        "gids/0": NO_GID,
        "gids/1": gid,
    }
    for file, text in files.items():
        write(folder / "ports/1" / file, text)
    if place:
        (folder / "device").symlink_to(add_pci_device(root, place, numa_node))
    if verbs:
        write(root / f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
    if node:
        write(root / f"dev/infiniband/uverbs{number}", "")
