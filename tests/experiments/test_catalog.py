"""A tape may send a live key only to a host that nobody but a provider can have."""

import pytest

from dejarun._providers.catalog import PROVIDERS, is_providers_own


@pytest.mark.parametrize(
    "host",
    [
        "api.together.xyz",
        "api.x.ai",
        "us-central1-aiplatform.googleapis.com",
        "bedrock-runtime.us-gov-west-1.amazonaws.com",
    ],
)
def test_a_providers_own_host(host):
    assert is_providers_own(host)


@pytest.mark.parametrize(
    "host",
    [
        "bedrock-runtime.s3.amazonaws.com",
        "bedrock-runtime.s3-us-west-2.amazonaws.com",
        "anyone.openai.azure.com",
        "api.together.example",
        "api.openai.com.example",
        "api.openai.com:8443",
        "",
    ],
)
def test_a_host_that_anybody_may_have(host):
    assert not is_providers_own(host)


def test_each_home_is_among_its_providers_hosts():
    assert all(is_providers_own(each.home.split("/")[2]) for each in PROVIDERS.values() if each.home and each.keys)
