"""The rule for a language model whose output layer is its embedding table."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flip.engine.rules import SUM_ROUNDING, EmbeddingGradients, ExampleGradients, rounding_unit, sum_margin


@dataclass(frozen=True)
class OutputUse:
    """The table as the output layer's weight. The backward pass meets this use first."""

    inputs: Tensor
    output_grads: Tensor
    gradients: list[ExampleGradients]


@dataclass(frozen=True)
class TiedGradients:
    """The two uses add up, so |X + Y|^2 is |X|^2 + |Y|^2 + 2 <X, Y>.

    With the output layer's inputs a and gradients g, and the embedding's gradients e, <X, Y> is the sum over an
    example's pairs of tokens s and t of g_s[id_t] (a_s . e_t).
    """

    output: OutputUse
    embedding: EmbeddingGradients

    def add_squared_norms(self, totals: Tensor) -> None:
        of_output, of_embedding = torch.zeros_like(totals), torch.zeros_like(totals)
        for gradients in self.output.gradients:
            gradients.add_squared_norms(of_output)
        self.embedding.add_squared_norms(of_embedding)
        # Each bound covers its own use's rounding, but not that rounding's product with the other use.
        output_error, embedding_error = self._rounding_errors()
        margin = output_error * of_embedding.sqrt() + embedding_error * of_output.sqrt()
        totals += of_output + of_embedding + 2 * (self._inner_products() + margin)

    def accumulate(self, factors: Tensor) -> None:
        for gradients in (*self.output.gradients, self.embedding):
            gradients.accumulate(factors)

    def _inner_products(self) -> Tensor:
        ids, rows, output = self.embedding.ids, self.embedding.rows, self.output
        embedding_grads = self.embedding.output_grads.masked_fill((ids == self.embedding.layer.padding_id)[:, None], 0)
        # A padded place points at its own example's first row, so that it cannot meet another example's NaN.
        numbers = torch.arange(len(ids), device=ids.device)
        products = []
        for own_rows, own_ids, inputs, grads in zip(
            *map(rows.buckets.split, (numbers, ids, output.inputs, embedding_grads)), strict=True
        ):
            picked = output.output_grads[own_rows.maximum(own_rows[:, :1])[:, :, None], own_ids[:, None, :]]
            products.append((inputs.double() @ grads.double().mT).mul_(picked).sum((1, 2)))
        return torch.cat(products)

    def _rounding_errors(self) -> tuple[Tensor, Tensor]:
        dtype, rows = self.output.inputs.dtype, self.embedding.rows
        inputs, grads, embedding_grads = (
            torch.linalg.vector_norm(matrix, dim=1, dtype=torch.promote_types(dtype, torch.float32)).double()
            for matrix in (self.output.inputs, self.output.output_grads, self.embedding.output_grads)
        )
        by_row = [sum_margin(dtype) * inputs * grads, SUM_ROUNDING * rounding_unit(dtype) * embedding_grads]
        output_error, embedding_error = inputs.new_zeros(2, len(rows)).index_add_(1, rows.owners, torch.stack(by_row))
        return output_error, embedding_error
