"""A typer command, set up by .env, pydantic-settings, a YAML file and Jinja templates."""

from datetime import datetime
from pathlib import Path

import httpx
import typer
import yaml
from dotenv import load_dotenv
from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader
from openai import OpenAI
from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

HERE = Path(__file__).resolve().parent
load_dotenv()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_file=".env")
    shop_name: str
    shop_token: SecretStr
    openai_api_key: SecretStr
    world_url: str
    data_dir: Path


def main(customer: str, count: int = 1):
    settings = Settings()
    config = yaml.safe_load((HERE / "config.yaml").read_text())
    cache = FileSystemBytecodeCache(str(settings.data_dir))
    template = Environment(loader=FileSystemLoader(HERE / "prompts"), bytecode_cache=cache).get_template("greet.j2")
    client = OpenAI(api_key=settings.openai_api_key.get_secret_value())
    for _ in range(count):
        prompt = template.render(config, shop=settings.shop_name, customer=customer, now=datetime.now())
        text = client.chat.completions.create(model=config["model"], messages=[{"role": "user", "content": prompt}])
        sent = httpx.post(
            f"{settings.world_url}/random",
            json={"to": customer, "text": text.choices[0].message.content},
            headers={"X-Shop": settings.shop_token.get_secret_value()},
        )
        typer.secho(f"{prompt} -> {sent.json()['value']} in {sent.elapsed}", fg="green")


if __name__ == "__main__":
    typer.run(main)
