import pytest

from support import optional


@pytest.fixture(autouse=True, params=["nodes", "plans"], scope="module")
def way(request):
    """Most of these models are small, so a plan would take every call from the replaced nodes."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "nodes":
            plans = optional("seqkern.onnx._session_plans").SessionPlans
            patch.setattr(plans, "run", lambda _, by_nodes, *arguments: by_nodes(*arguments))
        yield request.param
