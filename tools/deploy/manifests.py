"""Reads an example manifest as a kubelet would: each pod's name, command, variables, probes and firewall."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

EXAMPLES = Path(__file__).resolve().parents[2] / "docs/examples"


class Pod(NamedTuple):
    name: str
    """In the cluster's DNS."""
    labels: dict
    container: dict

    def port(self, name):
        return next(each["containerPort"] for each in self.container["ports"] if each["name"] == name)

    def probes(self):
        probes = [value["httpGet"] for name, value in self.container.items() if name.endswith("Probe")]
        return [(self.port(each["port"]), each["path"]) for each in probes]


class Manifest:
    def __init__(self, text):
        self.objects = list(yaml.safe_load_all(text))
        self.pods = {}
        for each in self.of_kind("StatefulSet", "Deployment"):
            name, spec = each["metadata"]["name"], each["spec"]
            host = f"{name}-0.{spec['serviceName']}" if "serviceName" in spec else name
            (container,) = spec["template"]["spec"]["containers"]
            self.pods[name.partition("-")[0]] = Pod(host, spec["template"]["metadata"]["labels"], container)

    @classmethod
    def of(cls, engine):
        return cls((EXAMPLES / f"kubernetes/{engine}.yaml").read_text())

    def of_kind(self, *kinds):
        return [each for each in self.objects if each["kind"] in kinds]

    def variables(self, pod, ip, secret):
        maps = {each["metadata"]["name"]: each["data"] for each in self.of_kind("ConfigMap")}
        found = {}
        for each in pod.container.get("envFrom", ()):
            found |= maps[each["configMapRef"]["name"]]
        for each in pod.container.get("env", ()):
            match each:
                case {"value": value}:
                    found[each["name"]] = value
                case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                    found[each["name"]] = ip
                case {"valueFrom": {"secretKeyRef": {"name": "pdfsm", "key": "secret"}}}:
                    found[each["name"]] = secret
                case _:
                    raise ValueError(f"there is no value for {each}")
        return found

    @staticmethod
    def command(pod, variables):
        words = pod.container["command"] + pod.container["args"]
        return [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in words]

    def admitted(self, pod, ips, monitoring_ip):
        """The network policy's rules for that pod, as matches of nft. `ips` are by the pods' short names."""
        (policy,) = [each["spec"] for each in self.of_kind("NetworkPolicy")]
        if not _selects(policy["podSelector"], pod):
            return ["meta l4proto tcp"]
        matches = []
        for rule in policy["ingress"]:
            ports = ", ".join(f"{each['port']}-{each.get('endPort', each['port'])}" for each in rule["ports"])
            (source,) = rule["from"]
            pods = [name for name, each in self.pods.items() if _selects(source.get("podSelector"), each)]
            sources = [monitoring_ip] if "namespaceSelector" in source else [ips[name] for name in pods]
            matches += [f"ip saddr {each} tcp dport {{ {ports} }}" for each in sources]
        return matches


def _selects(selector, pod):
    return selector is not None and selector["matchLabels"].items() <= pod.labels.items()
