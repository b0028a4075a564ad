"""Signs a request to Bedrock with AWS Signature Version 4, for a program that need not have botocore."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

from dejarun._errors import DejarunError

_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Signer(NamedTuple):
    region: str
    key_id: str
    secret: str
    session: str

    @classmethod
    def of(cls, environment: Mapping[str, str], region: str) -> Self:
        """Raises `DejarunError` if the environment holds no keys."""
        key_id, secret, session = (environment.get(name, "").strip() for name in _VARIABLES)
        if not (key_id and secret):
            raise DejarunError(
                "bedrock needs AWS_BEARER_TOKEN_BEDROCK, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which are not "
                'set. To export those of a profile, run: eval "$(aws configure export-credentials --format env)"'
            )
        return cls(region, key_id, secret, session)

    def headers(self, url: str, body: bytes) -> dict[str, str]:
        """Those that sign a POST with no query, for the next few minutes."""
        address, now = urlsplit(url), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        signed = {"host": address.netloc, "x-amz-date": now}
        signed |= {"x-amz-security-token": self.session} if self.session else {}
        lines, names = "".join(f"{name}:{value}\n" for name, value in signed.items()), ";".join(signed)
        request = "\n".join(["POST", quote(address.path), "", lines, names, hashlib.sha256(body).hexdigest()])
        scope = f"{now[:8]}/{self.region}/bedrock/aws4_request"
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request.encode()).hexdigest()])
        key = f"AWS4{self.secret}".encode()
        for part in (*scope.split("/"), text):
            key = hmac.digest(key, part.encode(), "sha256")
        fields = f"Credential={self.key_id}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
        return signed | {"Authorization": f"AWS4-HMAC-SHA256 {fields}"}
