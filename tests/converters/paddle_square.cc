// A Paddle custom operator: x * x * factor.
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

std::vector<paddle::Tensor> ScaledSquare(const paddle::Tensor& x, float factor) {
  auto y = paddle::experimental::empty_like(x);
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = x.data<float>()[i] * x.data<float>()[i] * factor;
  return {y};
}

PD_BUILD_OP(scaled_square).Inputs({"X"}).Outputs({"Out"}).Attrs({"factor: float"}).SetKernelFn(PD_KERNEL(ScaledSquare));
