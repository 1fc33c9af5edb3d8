import torch

import tilekit


def test_backward_can_be_given_the_outputs():
    @tilekit.custom_op(
        "tests::powers",
        backward=lambda first, second, x, n, exp, squared: (first * exp * n + second * 2 * x, None),
        save_outputs=True,
    )
    def powers(x: torch.Tensor, n: float) -> tuple[torch.Tensor, torch.Tensor]:
        return (x * n).exp(), x * x

    assert torch.autograd.gradcheck(powers, (torch.rand(3).double().requires_grad_(), 2.0))
