"""What the server makes of the variables that a deployment gives it."""

import re

from attnd.cli.flags import FLAGS
from attnd.cli.parser import parse_settings
from attnd_kernels.backends.gpu.compiler import PREBUILT
from tests.deploy.tools import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def image_stage(name):
    """The last of each instruction in that stage."""
    text = re.search(rf"^FROM \S+ AS {name}\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.M | re.S)[1]
    return dict(re.findall(r"^([A-Z]+) (.*)", text.replace("\\\n", ""), re.M))


def image_variables(name):
    return dict(pair.split("=", 1) for pair in image_stage(name)["ENV"].split())


def settings_in(image, variables, key_file=None):
    """With `key_file` in place of each key's file that is mounted."""
    variables = image_variables(image) | variables
    known = {f"ATTND_{name.upper()}" for name in FLAGS} | {PREBUILT}
    assert {name for name in variables if name.startswith("ATTND_")} <= known
    variables |= {name: str(key_file) for name in variables if name.endswith("_KEY_FILE")}
    return parse_settings(["serve"], variables)
