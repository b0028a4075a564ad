import json
import os
from urllib.request import urlopen


def run():
    with urlopen(f"{os.environ['WORLD_URL']}/random") as response:
        return json.load(response)["value"]
