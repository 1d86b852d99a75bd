"""A matrix that is known only by its products."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

from curvgan._core.errors import CurvganError

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

Product = Callable[[Tensor], Tensor]

MAX_DENSE_SIDE = 20_000
MAX_DENSE_ENTRIES = 400_000_000


class Operator:
    """A matrix that is known only by its products, as ``Linearization.block`` and ``Linearization.jacobian`` return it.

    ``operator @ v`` takes a flat vector, or a matrix whose columns are vectors, and returns a new tensor. The operator
    counts as a constant, so the result has a graph only if ``v`` has one. Operators can be added, subtracted, scaled by
    a number, and composed with ``@``.

    Args:
        product: Multiplies a flat vector by the matrix.
        transposed: Multiplies a flat vector by the matrix's transpose.
        shape: The numbers of rows and of columns.
        dtype: The dtype of the vectors.
        device: The device of the vectors.
        is_symmetric: Whether the matrix is known to be symmetric, as a Hessian is.
        parameters: If both the rows and the columns stand for the same parameters, their shapes by path, in order.

    Examples:
        >>> B = point.block("G", "D")
        >>> A = curvgan.linalg.identity(B) + 0.01 * (B @ B.T)
        >>> product = A @ point.grad("G")
    """

    def __init__(
        self,
        product: Product,
        transposed: Product,
        *,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        is_symmetric: bool = False,
        parameters: Mapping[str, torch.Size] | None = None,
    ) -> None:
        self.is_symmetric = is_symmetric
        self.parameters = parameters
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
        return self._like(self._transposed, self._product, (self.shape[1], self.shape[0]), self.is_symmetric)

    def __add__(self, other: Operator) -> Operator:
        self._require_fitting(other, "added to", getattr(other, "shape", None) == self.shape)
        mine = self.T
        theirs = other.T
        is_symmetric = self.is_symmetric and other.is_symmetric
        total = self._like(lambda v: self(v) + other(v), lambda u: mine(u) + theirs(u), self.shape, is_symmetric)
        total.parameters = self.parameters or other.parameters
        return total

    def __sub__(self, other: Operator) -> Operator:
        return self + -other

    def __neg__(self) -> Operator:
        return self * -1

    def __mul__(self, factor: float | Tensor) -> Operator:
        if not (isinstance(factor, Real) or (isinstance(factor, Tensor) and factor.dim() == 0)):
            raise CurvganError(
                "An operator is scaled by one number. Use @ for a product, and linalg.diagonal(vector) @ operator for "
                "one number a row."
            )
        transposed = self.T
        scale = factor.detach() if isinstance(factor, Tensor) else float(factor)
        return self._like(lambda v: scale * self(v), lambda u: scale * transposed(u), self.shape, self.is_symmetric)

    __rmul__ = __mul__
    __array_ufunc__ = None  # This makes a NumPy number on the left of * leave the multiplication to the operator.

    def __truediv__(self, divisor: float | Tensor) -> Operator:
        return self * (1 / divisor)

    def _like(self, product: Product, transposed: Product, shape: tuple[int, int], is_symmetric: bool) -> Operator:
        return Operator(
            product,
            transposed,
            shape=shape,
            dtype=self.dtype,
            device=self.device,
            is_symmetric=is_symmetric,
            parameters=self.parameters if shape == self.shape else None,
        )

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Split a flat vector, such as an eigenvector, into one tensor for each parameter.

        Args:
            vector: A flat vector with an entry for each of the operator's columns.

        Returns:
            Views of the vector in the parameters' shapes, by the parameters' paths.

        Examples:
            >>> point.block("D", "D").unflatten(point.grad("D"))["D.main.0.weight"].shape
            torch.Size([16, 2])
        """
        if self.parameters is None:
            raise CurvganError("This operator names no parameters. A Hessian and a game's whole Jacobian do.")
        if not isinstance(vector, Tensor) or vector.shape != self.shape[1:]:
            raise CurvganError(f"unflatten needs a flat tensor of size {self.shape[1]}, such as vectors[:, 0].")
        parts = vector.split([shape.numel() for shape in self.parameters.values()])
        return {path: part.view(shape) for (path, shape), part in zip(self.parameters.items(), parts, strict=True)}

    def _require_fitting(self, other: object, verb: str, fits: bool) -> None:
        if not isinstance(other, Operator):
            raise CurvganError(
                f"A {type(other).__name__} cannot be {verb} an operator. Write A + 0.1 * linalg.identity(A), or "
                "A + linalg.diagonal(vector)."
            )
        if not fits or (other.dtype, other.device) != (self.dtype, self.device):
            raise CurvganError(f"{other!r} cannot be {verb} {self!r}. Check their players, and which needs .T.")

    @overload
    def __matmul__(self, other: Operator) -> Operator: ...
    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    def __matmul__(self, other: Operator | Tensor) -> Operator | Tensor:
        if not isinstance(other, Operator):
            return self(other)
        self._require_fitting(other, "composed with", other.shape[0] == self.shape[1])
        mine = self.T
        theirs = other.T
        return self._like(lambda v: self(other(v)), lambda u: theirs(mine(u)), (self.shape[0], other.shape[1]), False)

    def __call__(self, vector: Tensor) -> Tensor:
        require_like(vector, "The vector", self.dtype, self.device)
        rows, columns = self.shape
        if vector.dim() not in (1, 2) or len(vector) != columns:
            raise CurvganError(
                f"The vector has shape {tuple(vector.shape)}, but this {rows} x {columns} operator needs a flat one "
                f"of size {columns}. Give one entry per trainable parameter element of the column players; "
                "a vector of the row players goes with operator.T."
            )
        product = self._times(vector.detach())
        return linear_in(vector, product, self.T) if needs_a_graph(vector) else product

    def _times(self, vector: Tensor) -> Tensor:
        if vector.dim() == 1:
            return self._product(vector.contiguous())
        result = vector.new_empty(self.shape[0], vector.shape[1])
        for column in range(vector.shape[1]):
            result[:, column] = self._product(vector[:, column].contiguous())
        return result

    def to_dense(self) -> Tensor:
        """Return the matrix as a tensor. This takes one product for each row or each column, whichever are fewer.

        Examples:
            >>> curvgan.linalg.diagonal(torch.tensor([1.0, 2.0])).to_dense().tolist()
            [[1.0, 0.0], [0.0, 2.0]]
        """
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
        """Return the operator as a SciPy ``LinearOperator``. It takes real or complex arrays, and computes in this
        operator's dtype.

        Examples:
            >>> from scipy.sparse.linalg import svds
            >>> largest = svds(point.block("G", "D").to_scipy(), k=1, return_singular_vectors=False)
        """
        # This import takes a third of a second, which most users need not wait for.
        from scipy.sparse.linalg import LinearOperator

        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        return LinearOperator(
            self.shape, matvec=self._on_array, rmatvec=partial(Operator._on_array, self.T), dtype=dtype
        )

    def _on_array(self, array: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(array):
            return self._on_array(array.real) + 1j * self._on_array(array.imag)
        product = self @ torch.tensor(np.ascontiguousarray(array).ravel(), dtype=self.dtype, device=self.device)
        return product.cpu().to(torch.promote_types(self.dtype, torch.float32)).numpy()


def needs_a_graph(vector: Tensor) -> bool:
    return vector.requires_grad and torch.is_grad_enabled()


def linear_in(vector: Tensor, image: Tensor, transposed: Product) -> Tensor:
    """Give ``image``, the result of a constant linear map of ``vector``, its place in autograd's graph."""
    return _Linear.apply(vector, [image], transposed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vector: Tensor, image: list[Tensor], transposed: Product) -> Tensor:
        ctx.transposed = transposed
        return image[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(gradient), None, None


# What the solvers take for a matrix.
Map = Operator | Tensor | Product


def diagonal(vector: Tensor) -> Operator:
    """Make a diagonal operator.

    Args:
        vector: The entries of the diagonal.

    Returns:
        The operator that multiplies a vector by them, entry by entry.

    Examples:
        >>> curvgan.linalg.diagonal(torch.tensor([1.0, 2.0])) @ torch.ones(2)
        tensor([1., 2.])
    """
    require_vector(vector, "A diagonal")
    entries = vector.detach()
    size = len(vector)
    return Operator(
        entries.mul, entries.mul, shape=(size, size), dtype=vector.dtype, device=vector.device, is_symmetric=True
    )


def identity(like: Operator | Tensor) -> Operator:
    """Make an identity operator.

    Args:
        like: An operator, whose number of rows is used, or a flat vector, whose length is used.

    Returns:
        The identity of that size, dtype and device.

    Examples:
        >>> hessian = point.block("D", "D")
        >>> damped = hessian + 0.1 * curvgan.linalg.identity(hessian)
    """
    size = like.shape[0]
    return Operator(
        Tensor.clone, Tensor.clone, shape=(size, size), dtype=like.dtype, device=like.device, is_symmetric=True
    )


def as_product(A: Map, like: Tensor, what: str) -> Product:
    """Return a function that multiplies by ``A``, and that checks its results against the vector ``like``."""
    if isinstance(A, Operator | Tensor) and tuple(A.shape) != (len(like), len(like)):
        raise CurvganError(
            f"{what} has shape {tuple(A.shape)}, but must be {len(like)} x {len(like)}. "
            "For a diagonal use linalg.diagonal(vector)."
        )
    if isinstance(A, Tensor):
        require_like(A, what, like.dtype, like.device)
    elif not callable(A):
        raise CurvganError(f"{what} is a {type(A).__name__}. Pass an Operator, a tensor or a function of a vector.")

    def product(vector: Tensor) -> Tensor:
        result = A @ vector if isinstance(A, Tensor) else A(vector)
        require_like(result, f"What {what} returned", like.dtype, like.device)
        if result.shape != like.shape:
            raise CurvganError(
                f"{what} returned shape {tuple(result.shape)}. It must return a vector like its argument."
            )
        return result.detach()

    return product


def as_operator(A: Map, like: Tensor | None) -> Operator:
    """Return a square operator for a solver's kind of matrix. A function needs a vector ``like`` its argument."""
    if isinstance(A, Operator) and like is None:
        return A
    if isinstance(A, Tensor) and A.dim() == 2 and A.is_floating_point() and len(A) and like is None:
        like = A.new_empty(len(A))
    if like is None and callable(A):
        raise CurvganError(
            "A function does not tell its size. Pass a flat vector of its size, dtype and device as like=, such as "
            "like=torch.zeros(n)."
        )
    if like is None:
        raise CurvganError(f"This needs a square operator, a real matrix or a function, not a {type(A).__name__}.")
    require_vector(like, "like")
    product = as_product(A, like, "The operator")
    if isinstance(A, Operator):
        return A

    def transposed(_: Tensor) -> Tensor:
        raise CurvganError("A function has no transpose. Make a linalg.Operator of both products.")

    def on_copies(vector: Tensor) -> Tensor:
        """The function may write into its argument, or return the same buffer each time."""
        return product(vector.clone()).clone()

    return Operator(on_copies, transposed, shape=(len(like), len(like)), dtype=like.dtype, device=like.device)


def require_vector(vector: object, what: str) -> None:
    if not (isinstance(vector, Tensor) and vector.dim() == 1 and len(vector) and vector.is_floating_point()):
        raise CurvganError(f"{what} must be a flat tensor of real floating-point numbers, and not empty.")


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
