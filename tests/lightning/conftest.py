import os
import warnings

import pytest


@pytest.fixture(autouse=True)
def our_warnings_are_errors():
    """No run may warn from our code, unless its test expects that. Lightning's advice is of no interest."""
    environment = dict(os.environ)
    with warnings.catch_warnings():
        warnings.filterwarnings("error")
        warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning|jsonargparse)\.")
        for category in (DeprecationWarning, FutureWarning, ResourceWarning):
            warnings.filterwarnings("ignore", category=category)
            warnings.filterwarnings("error", category=category, module="qat_plugin")
        yield
    os.environ.clear()
    os.environ.update(environment)
