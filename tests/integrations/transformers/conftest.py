from tests.integrations.accelerate.conftest import fresh_accelerate  # noqa: F401
