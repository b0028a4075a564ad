import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519


@pytest.fixture
def make_keys(project):
    def make(name="", key=None):
        """The paths of a private and a public key, as openssl writes them."""
        key, pem = key or ed25519.Ed25519PrivateKey.generate(), serialization.Encoding.PEM
        private, public = project.outside / f"{name}private.pem", project.outside / f"{name}public.pem"
        private.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
        return private, public

    return make


@pytest.fixture
def moto(tmp_path_factory):
    from support.s3 import S3

    yield (server := S3("moto", tmp_path_factory.mktemp("moto")))
    server.stop()


@pytest.fixture(params=["folder", "s3"])
def s3(request, project):
    """The project's store is a folder, and this is None; or it is on SeaweedFS."""
    if request.param == "folder":
        return None
    server = request.getfixturevalue("seaweed")
    project.env |= server.new_store()
    return server
