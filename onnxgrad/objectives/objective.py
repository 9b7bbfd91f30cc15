from typing import Any

LossLike = Any
Objective = Any
