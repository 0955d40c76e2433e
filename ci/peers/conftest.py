import functools

import pytest
import torch

import tiny

# The models are so small that threads only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny model, which is built when it is first asked for."""

    @functools.cache
    def build(shape, saved_as):
        return tiny.build_model(tmp_path_factory.mktemp(f"{shape}-{saved_as}"), shape, saved_as)

    return build


@pytest.fixture
def record_property(record_property):
    """Records plain floats, since pytest-xdist cannot send NumPy's numbers between its processes."""
    return lambda name, value: record_property(name, float(value))


def pytest_terminal_summary(terminalreporter):
    """Lists the deviations that were measured, so that a drift towards a limit shows."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    for report in reports:
        if report.user_properties:
            figures = ", ".join(f"{name} {value:.1e}" for name, value in report.user_properties)
            terminalreporter.write_line(f"{report.head_line}: {figures}")
