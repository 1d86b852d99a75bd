"""A matrix that is known only by its products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from curvgan._errors import CurvganError

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

Product = Callable[[Tensor], Tensor]

MAX_DENSE_SIDE = 20_000
MAX_DENSE_ENTRIES = 400_000_000


class Operator:
    """A linear map between flat vectors, from ``Linearization.block`` or ``Linearization.jacobian``.

    ``operator @ v`` takes a vector, or a matrix whose columns are vectors, and returns a new, detached tensor.
    """

    def __init__(
        self, product: Product, transposed: Product, *, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._product = product
        self._transposed = transposed
        self.shape = shape
        self.dtype = dtype
        self.device = device

    def __repr__(self) -> str:
        return f"Operator(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @property
    def T(self) -> Operator:
        """The transpose. It shares the kept graph."""
        rows, columns = self.shape
        return Operator(self._transposed, self._product, shape=(columns, rows), dtype=self.dtype, device=self.device)

    def __matmul__(self, vector: Tensor) -> Tensor:
        require_like(vector, "The vector", self.dtype, self.device)
        rows, columns = self.shape
        if vector.dim() not in (1, 2) or len(vector) != columns:
            raise CurvganError(
                f"The vector has shape {tuple(vector.shape)}, but this {rows} x {columns} operator needs a flat one "
                f"of size {columns}. Give one entry per trainable parameter element of the column players; "
                "a vector of the row players goes with operator.T."
            )
        vector = vector.detach()
        if vector.dim() == 1:
            return self._product(vector.contiguous())
        result = vector.new_empty(rows, vector.shape[1])
        for column in range(vector.shape[1]):
            result[:, column] = self._product(vector[:, column].contiguous())
        return result

    def to_dense(self) -> Tensor:
        """The matrix itself, at one product for each row or each column, whichever are fewer."""
        rows, columns = self.shape
        if min(rows, columns) > MAX_DENSE_SIDE or rows * columns > MAX_DENSE_ENTRIES:
            raise CurvganError(
                f"A dense {rows:,} x {columns:,} matrix is too large: to_dense() allows {MAX_DENSE_SIDE:,} products "
                f"and {MAX_DENSE_ENTRIES:,} entries. Use @, or to_scipy() with an iterative method."
            )
        if rows < columns:
            return self.T.to_dense().T.contiguous()
        return self @ torch.eye(columns, dtype=self.dtype, device=self.device)

    def to_scipy(self) -> LinearOperator[Any]:
        """A SciPy ``LinearOperator``. It takes real or complex arrays; products run in this operator's dtype."""
        from scipy.sparse.linalg import LinearOperator  # a third of a second that most users need not pay

        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        return LinearOperator(
            self.shape, matvec=self._on_array, rmatvec=partial(Operator._on_array, self.T), dtype=dtype
        )

    def _on_array(self, array: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(array):
            return self._on_array(array.real) + 1j * self._on_array(array.imag)
        product = self @ torch.tensor(np.ascontiguousarray(array).ravel(), dtype=self.dtype, device=self.device)
        return product.to("cpu", torch.promote_types(self.dtype, torch.float32)).numpy()


def require_like(tensor: object, what: str, dtype: torch.dtype, device: torch.device) -> None:
    """Refuse anything but a tensor of the parameters' dtype and device."""
    if not isinstance(tensor, Tensor):
        raise CurvganError(f"{what} is a {type(tensor).__name__}, not a tensor. Convert it with torch.as_tensor.")
    if tensor.dtype != dtype:
        raise CurvganError(f"{what} has dtype {tensor.dtype}, but the parameters have {dtype}. Use .to({dtype}).")
    if tensor.device != device:
        raise CurvganError(
            f"{what} is on device {tensor.device}, but the parameters are on {device}. Use .to('{device}')."
        )
