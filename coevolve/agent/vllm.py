"""A `serve` hook that loads a LoRA adapter into a running vLLM server."""

from typing import Any

import httpx

from coevolve.llm.client import api_url, read_key
from coevolve.schema.hashing import content_hash
from coevolve.sdk import CoevolveError, SetupError, current_job

LOADING_SECONDS = 600
# The prompt is shorter than a block of vLLM's prefix cache, so a cache hit cannot change how the result is rounded.
PROBE_REQUEST = {"prompt": "The next step is", "max_tokens": 8, "temperature": 0, "logprobs": 5}


def serve(checkpoint: str) -> str:
    """The name under which the server in the job's `base_url` option answers as this checkpoint."""
    options = current_job().options
    if "base_url" not in options:
        raise SetupError("The vLLM hook needs `base_url` in [agent], or in the options of [rollout].")
    key = read_key(options.get("api_key_env"))
    with httpx.Client(headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=LOADING_SECONDS) as http:
        try:
            model_name = load_adapter(http, options["base_url"], checkpoint)
            check_adapter_applied(http, options["base_url"], model_name, checkpoint)
            return model_name
        except httpx.HTTPError as error:
            raise CoevolveError(f"vLLM at {options['base_url']} could not serve {checkpoint}: {error}") from error


def load_adapter(http: httpx.Client, base_url: str, checkpoint: str) -> str:
    name = f"coevolve-{content_hash(checkpoint)[:16]}"

    def served() -> str | None:
        models = _list_models(http, base_url)
        return next((each for each in (checkpoint, name) if each in models), None)

    if known := served():
        return known
    response = http.post(api_url(base_url, "load_lora_adapter"), json={"lora_name": name, "lora_path": checkpoint})
    # A refusal may only mean that another worker loaded it first.
    if response.is_success or served():
        return name
    raise (CoevolveError if response.is_server_error else SetupError)(
        f"vLLM answered {response.status_code} to loading {checkpoint}: {response.text[:300]} It must see that path, "
        "and run with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=True."
    )


def check_adapter_applied(http: httpx.Client, base_url: str, model_name: str, checkpoint: str) -> None:
    """Raise SetupError if the adapter `model_name` gives exactly its base model's log-probabilities.

    vLLM accepts an adapter whose keys match none of its modules, and then answers as the base model.
    """
    base_model = _list_models(http, base_url).get(model_name, {}).get("parent")
    if not base_model:
        return
    adapter_logprobs = _probe_logprobs(http, base_url, model_name)
    if adapter_logprobs and adapter_logprobs == _probe_logprobs(http, base_url, base_model):
        raise SetupError(
            f"vLLM loaded the adapter {checkpoint}, but its log-probabilities are identical to those of the base model "
            f"{base_model}, so none of it is applied. Check that the adapter's keys match the base model's module "
            "names: for Qwen3.5 they must contain `model.language_model.layers`."
        )


def _list_models(http: httpx.Client, base_url: str) -> dict[str, dict[str, Any]]:
    return {model["id"]: model for model in http.get(api_url(base_url, "models")).raise_for_status().json()["data"]}


def _probe_logprobs(http: httpx.Client, base_url: str, model_name: str) -> Any:
    """None if the server gives none, as behind a gateway that passes on only chat completions."""
    response = http.post(api_url(base_url, "completions"), json={"model": model_name, **PROBE_REQUEST})
    return response.json()["choices"][0].get("logprobs") if response.is_success else None
