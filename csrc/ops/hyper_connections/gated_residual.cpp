#include "ops/hyper_connections/gated_residual.h"

#include "ops/hyper_connections/streams.h"

namespace pypto_ops::gated_residual {

using namespace blocks;

Block::Block(Call& call, const Table& streams, int64_t count, const rms_norm::Norm& norm,
             const Weights& given, Names names, const Table& mixed, const Table& weights)
    : norm_(norm),
      extent_{call.rows, count, streams.width / count},
      streams_(streams),
      mixed_(mixed),
      weights_(given.inject ? weights : Table()),
      down_(call, given.down, names.down, streams.width),
      up_(call, given.up, names.up, down_.features()) {
  up_.check_features(streams.width);
  normed_ = call.table(streams.width), logits_ = call.table(streams.width);
  low_ = call.table(down_.features());
  first_.push_back(down_.product(call, normed_, low_));
  if (given.inject) {
    inject_.emplace(call, *given.inject, names.inject, streams.width);
    inject_->check_features(count);
    first_.push_back(inject_->product(call, normed_, weights_));
  }
  second_ = up_.product(call, low_, logits_);
}

void Block::for_tokens(Member& member, int64_t each,
                       c10::function_ref<void(cpu::StreamExtent, int64_t)> body) const {
  member.share(at::divup(extent_.rows, each), [&](int64_t task) {
    const int64_t first = task * each;
    body({std::min(each, extent_.rows - first), extent_.count, extent_.hidden}, first);
  });
}

void Block::run(Member& member, Products next) const {
  const auto normalise = [&](cpu::StreamExtent part, int64_t first) {
    norm_.forward({part.rows, streams_.width}, streams_.from(first), {}, normed_.from(first));
  };
  const auto activate = [&](cpu::StreamExtent part, int64_t first) {
    PYPTO_LOOP(activate_stream_gates)(part, low_.width, low_.from(first), weights_.from(first));
  };
  const auto mix = [&](cpu::StreamExtent part, int64_t first) {
    PYPTO_LOOP(mix_streams)(part, normed_.from(first), logits_.from(first), mixed_.from(first));
  };
  // With enough tokens, a thread takes a run of them through all the steps, within its own cache.
  if (const int64_t own = at::divup(extent_.rows, at::get_num_threads()); own >= cpu::kRowStep) {
    // A few short runs would be shared unevenly.
    const int64_t run = own >= kMostSharesPerThread * cpu::kRowStep ? cpu::kRowStep : own;
    return for_tokens(member, run, [&](cpu::StreamExtent part, int64_t first) {
      const auto multiply = [&](const cpu::Product& each) {
        PYPTO_LOOP(run_product)(each, {first, first + part.rows}, {0, each.features});
      };
      normalise(part, first);
      std::ranges::for_each(first_, multiply);
      activate(part, first);
      multiply(second_);
      mix(part, first);
    });
  }
  const int64_t each = grain(streams_.width);
  member.expect(first_);
  for_tokens(member, each, normalise);
  member.multiply(first_);
  member.expect(second_);
  for_tokens(member, each, activate);
  member.multiply(second_);
  member.expect(next);
  for_tokens(member, each, mix);
}

void Block::inject(Member& member, const Table& result) const {
  for_tokens(member, grain(streams_.width), [&](cpu::StreamExtent part, int64_t first) {
    const cpu::Rows streams = streams_.from(first);
    PYPTO_LOOP(inject_streams)(part, result.from(first), streams, weights_.from(first), streams);
  });
}

void forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Arguments args(op, *stack);
  const Tensor x = args.tensor(), norm_weight = args.tensor();
  const int64_t count = args.integer();
  Weights weights{args.operands(), args.operands()};
  const OptionalTensor inject = args.optional(), scale = args.optional();
  const OptionalTensor zero_point = args.optional(), bias = args.optional();
  Call call{x, false, args.real(), args.text(), args.flag()};
  const int64_t hidden = streams::checked_width(x, "x", count);
  TORCH_CHECK(inject || !(scale || zero_point || bias), "inject_",
              scale        ? "scale"
              : zero_point ? "zero_point"
                           : "bias",
              " needs inject_weight");
  if (inject) weights.inject = {*inject, scale, zero_point, bias};
  rms_norm::Norm norm = call.norm(norm_weight, "norm_weight", call.hidden);
  norm.set_group_size(hidden);
  const Tensor mixed = empty(with_last_size(x, hidden), call.dtype);
  const Tensor stream_weights = empty(with_last_size(x, inject ? count : 0), call.dtype);
  const Block block(call, call.x, count, norm, weights, {"down_", "up_", "inject_"}, mixed,
                    stream_weights);
  call.run([&](Member& member) { block.run(member); });
  torch::jit::push(*stack, mixed, stream_weights);
}

TORCH_LIBRARY_IMPL(pypto, CPU, m) {
  m.impl("gated_residual", torch::CppFunction::makeFromBoxedFunction<forward>());
}

}  // namespace pypto_ops::gated_residual
