import pytest

pytest.register_assert_rewrite(*(f"tests.deploy.{name}" for name in ("tools", "proxy", "fleet", "settings")))
