import pytest

from wdsload import native
from wdsload.native import extension


@pytest.fixture(params=["kernel", "pillow"])
def either_path(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(extension, "why_missing", "this test turned it off")
    elif not native.available():
        pytest.skip("the C kernel is not built")
    return request.param
