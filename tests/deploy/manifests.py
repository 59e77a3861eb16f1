"""The files in deploy/, and the containers that llmaz and Compose would make of them."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/outrider"
GPU_VALUES = CHART / "values-gpu.yaml"
EVERY_OPTION = Path(__file__).with_name("every_option.yaml")
COMPOSE_FILES = [DEPLOY / "compose/compose.yaml", DEPLOY / "compose/compose.adaptive.yaml"]
PARALLEL_FILES = [*COMPOSE_FILES, DEPLOY / "compose/compose.parallel.yaml"]


class _ComposeLoader(yaml.SafeLoader):
    """Reads Compose's `!reset []` as the empty list that it leaves."""


_ComposeLoader.add_constructor("!reset", yaml.SafeLoader.construct_sequence)


def documents(folder):
    texts = [path.read_text() for path in sorted((DEPLOY / folder).glob("*.yaml"))]
    return parsed("\n---\n".join(texts))


def aibrix_on_gpus():
    """Apply an overlay's patches. `make deploy-check` compares the result with kustomize's."""
    folder = DEPLOY / "aibrix-gpu"
    overlay = yaml.safe_load((folder / "kustomization.yaml").read_text())
    [base] = overlay["resources"]
    objects = [each for each in documents(folder / base) if each["kind"] != "Kustomization"]
    for patch in overlay["patches"]:
        for change in yaml.safe_load((folder / patch["path"]).read_text()):
            *steps, last = change["path"].split("/")[1:]
            place = one(objects, patch["target"]["kind"])
            for step in steps:
                place = place[int(step) if step.isdigit() else step]
            if last == "-":
                place.append(change["value"])
            else:
                assert (last in place) == (change["op"] == "replace")
                place[last] = change["value"]
    return objects


def parsed(text):
    return list(filter(None, yaml.load_all(text, _ComposeLoader)))


def one(objects, kind):
    [found] = [each for each in objects if each["kind"] == kind]
    return found


def pod_of(objects):
    return one(objects, "Deployment")["spec"]["template"]


def llmaz_container(claims, models_folder="/workspace/models"):
    """Build the container as llmaz does: the roles pick the config and fill in its variables."""
    objects = documents("llmaz")
    runtime = one(objects, "BackendRuntime")["spec"]
    models = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] == "OpenModel"}
    names = {claim.get("role", "main"): claim["name"] for claim in claims}
    variables = {"ModelName": names["main"]}
    for role, name in names.items():
        file = models[name]["source"]["modelHub"]["filename"]
        variables["ModelPath" if role == "main" else "DraftModelPath"] = f"{models_folder}/{file}"
    wanted = "speculative-decoding" if "draft" in names else "default"
    [config] = [each for each in runtime["recommendedConfigs"] if each["name"] == wanted]
    arguments = [
        re.sub(r"\{\{ ?\.(\w+) ?\}\}", lambda match: variables[match[1]], argument)
        for argument in config["args"]
    ]
    return runtime | {
        "args": arguments,
        "env": runtime.get("envs", []),
        "resources": config["resources"],
        "ports": [{"name": "http", "containerPort": 8080}],
    }


def lws_container(role, index):
    """Fill in the variables that the LeaderWorkerSet controller gives a pod."""
    group = one(documents("lws"), "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    [container] = group[f"{role}Template"]["spec"]["containers"]
    variables = {"GROUP_SIZE": group["size"], "WORKER_INDEX": index, "LEADER_ADDRESS": "a-0.a.b"}
    arguments = [
        re.sub(r"\$\(LWS_(\w+)\)", lambda match: str(variables[match[1]]), argument)
        for argument in container["args"]
    ]
    return container | {"args": arguments}


def playground_claims():
    return one(documents("llmaz"), "Playground")["spec"]["modelClaims"]["models"]


def compose_service(files, **variables):
    """Merge the files and fill in variables. `make deploy-check` compares this with Compose."""

    def filled(text):
        def value(match):
            name, operator, rest = match.groups()
            return variables[name] if operator == "?" else variables.get(name, rest)

        return re.sub(r"\$\{(\w+):([-?])([^}]*)\}", value, text)

    service, environment, volumes = {}, {}, []
    for file in files:
        service |= (own := yaml.load(file.read_text(), _ComposeLoader)["services"]["outrider"])
        environment |= own.get("environment", {})
        volumes += own.get("volumes", [])
    return service | {
        "command": list(map(filled, service["command"])),
        "ports": list(map(filled, service["ports"])),
        "volumes": list(map(filled, volumes)),
        "environment": {k: filled(v) for k, v in environment.items() if v is not None},
    }


def compose_container(service):
    variables = [{"name": name, "value": text} for name, text in service["environment"].items()]
    return {"args": service["command"], "env": variables}


def dockerfile():
    """Split the Dockerfile into each instruction's name and arguments."""
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    return [line.split(maxsplit=1) for line in text.replace("\\\n", "").splitlines() if line]
