"""Runs pdfsm over real RDMA verbs without a card, in a QEMU guest with Soft-RoCE and no network.

The guest is Debian's kernel and busybox. It sees /usr, this checkout and this Python, all read-only.
"""

import argparse
import lzma
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import wheels

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# For each Debian package, a file that it brings.
PACKAGES = {
    "qemu-system-x86": "/usr/bin/qemu-system-x86_64",
    "ibverbs-providers": "/etc/libibverbs.d/rxe.driver",
    "libibverbs-dev": "/usr/include/infiniband/verbs.h",
    "iproute2": "/usr/bin/rdma",
    "cpio": "/usr/bin/cpio",
    "gcc": "/usr/bin/gcc",
}
MODULES = (
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "crc32_generic",
    "veth",
    "sch_netem",
    "sch_plug",
    "ib_uverbs",
    "rdma_rxe",
)
STEPS = {
    "doctor": ["-m pdfsm doctor"],
    "tests": ["-m pytest tests/rdma -v -rP --show-capture=stdout -p no:cacheprovider --timeout 900"],
    "conformance": ["-m pdfsm conformance --transport mooncake --rdma-device rxe0 --scale 10"],
}


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def install_packages():
    missing = [name for name, file in PACKAGES.items() if not Path(file).exists()]
    if not shutil.which("apt-get") or os.uname().machine != "x86_64":
        sys.exit("The guest is built from Debian's packages, so this needs Debian on x86-64.")
    if missing and os.geteuid():
        sys.exit(f"Some packages are missing. Run: sudo apt-get install {' '.join(missing)}")
    if missing:
        output("apt-get", "-qq", "update")
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        output("apt-get", "-qq", "install", "-y", "--no-install-recommends", *missing, env=environment)


def unpack_kernel(cache):
    """Downloads once, and installs nothing."""
    unpacked = cache / "packages"
    if not unpacked.exists():
        kernel = re.search(r"Depends: (\S+)", output("apt-cache", "depends", "linux-image-amd64", text=True))
        if kernel is None:
            sys.exit("apt knows no linux-image-amd64. Run: sudo apt-get update")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            output("apt-get", "-qq", "download", kernel[1], "busybox-static", cwd=folder)
            for package in Path(folder).glob("*.deb"):
                output("dpkg-deb", "--extract", package, Path(folder, "all"))
            Path(folder, "all").rename(unpacked)
    return unpacked


def modules_in_order(unpacked):
    """Each after those that it needs. One without a file is built into the kernel."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in unpacked.rglob("*.ko*")}
    found = {}

    def visit(name):
        if name in files and name not in found:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                visit(needed.replace("-", "_"))
            found[name] = code

    for name in MODULES:
        visit(name)
    return found


def build_initrd(unpacked, tree):
    for folder in "guest", "modules":
        (tree / folder).mkdir(parents=True)
    shutil.copy(HERE / "init", tree)
    shutil.copy(next(unpacked.glob("**/bin/busybox")), tree / "guest")
    library = tree / "guest/finite_retries.so"
    output(
        "gcc", "-shared", "-fPIC", HERE / "finite_retries.c", "-o", library, "-Wl,--no-as-needed", "-libverbs"
    )
    for number, (name, code) in enumerate(modules_in_order(unpacked).items()):
        (tree / f"modules/{number:02}-{name}.ko").write_bytes(code)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    return output("cpio", "--quiet", "--create", "--format=newc", input=names.encode(), cwd=tree)


def shared_folders():
    wanted = {
        Path(each).resolve() for each in ("/usr", "/etc/libibverbs.d", ROOT, sys.prefix, sys.base_prefix)
    }
    return sorted(each for each in wanted if wanted.isdisjoint(each.parents))


def boot(unpacked, work, script, timeout_s):
    exchange, folders = work / "exchange", shared_folders()
    exchange.mkdir()
    (exchange / "folders").write_text("".join(f"{each}\n" for each in folders))
    (exchange / "command").write_text(script)
    (work / "initrd").write_bytes(build_initrd(unpacked, work / "tree"))
    command = [
        "nice", "qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio",
        "-no-reboot", "-accel", "tcg,tb-size=256", "-cpu", "Nehalem", "-smp", "1", "-m", "3G",
        "-kernel", next(unpacked.glob("boot/vmlinuz-*")), "-initrd", work / "initrd",
        "-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off",
    ]  # fmt: skip
    shares = {"exchange": exchange} | {f"folder{n},readonly=on": each for n, each in enumerate(folders)}
    for tag, folder in shares.items():
        path = str(folder).replace(",", ",,")
        command += ["-virtfs", f"local,path={path},security_model=none,multidevs=remap,mount_tag={tag}"]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        sys.exit(f"The guest was stopped after {timeout_s:g} s. See --timeout.")
    if not (exchange / "status").exists():
        sys.exit("The guest ended before its command did.")
    return int((exchange / "status").read_text())


def main():
    parser = argparse.ArgumentParser(prog="tools/run rdma", description=__doc__)
    parser.add_argument("--only", choices=STEPS, action="append", help="run this step, and not all")
    parser.add_argument("--command", help="run this shell command in the guest instead")
    parser.add_argument("--mooncake", metavar="WHEEL==VERSION", help="in place of the installed wheel")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS", help="default: %(default)s")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the guest ends with this process.
    steps = [f"python {line}" for step in options.only or STEPS for line in STEPS[step]]
    cache = Path(sys.prefix, "rdma-guest").resolve()
    install_packages()
    script = [
        f"cd {shlex.quote(str(ROOT))}",
        f"export PYTHONPATH=$PWD PATH={shlex.quote(str(Path(sys.prefix, 'bin').resolve()))}:$PATH",
        wheels.install(options.mooncake, cache) if options.mooncake else "",
        *(f"{line} || status=1" for line in ([options.command] if options.command else steps)),
        "exit ${status:-0}",
    ]
    unpacked = unpack_kernel(cache)
    with tempfile.TemporaryDirectory(prefix="pdfsm-rdma-") as work:
        return boot(unpacked, Path(work), "\n".join(script), options.timeout)


if __name__ == "__main__":
    sys.exit(main())
