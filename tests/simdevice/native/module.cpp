// The parts that need torch's heaviest headers: autocast, the process-group backend, and the Python bindings.
#include <ATen/autocast_mode.h>
#include <c10/core/StreamGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <span>

#include "device.h"

namespace sim {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// Autocast, with CUDA's lists of operators.

enum class Policy { kLower, kFloat, kFloatResult, kWidest };

class Autocast final : public c10::OperatorKernel {
 public:
  explicit Autocast(Policy policy) : policy_(policy) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
    auto values = std::span(*stack).last(op.schema().arguments().size());
    if (policy_ == Policy::kFloatResult) {
      c10::IValue& dtype = values[*op.schema().argumentIndexWithName("dtype")];
      if (dtype.isNone() && at::autocast::is_eligible(values[0].toTensor(), kType)) dtype = at::kFloat;
      return op.callBoxed(stack);
    }
    at::ScalarType dtype = policy_ == Policy::kFloat ? at::kFloat : at::autocast::get_autocast_dtype(kType);
    for (c10::IValue& value : values)
      if (policy_ == Policy::kWidest && value.isTensor())
        dtype = at::autocast::prioritize(dtype, value.toTensor(), kType);
    for (c10::IValue& value : values) {
      if (value.isTensor()) value = at::autocast::cached_cast(dtype, value.toTensor(), kType);
      if (value.isTensorList()) value = at::autocast::cached_cast(dtype, at::TensorList(value.toTensorVector()), kType);
    }
    op.callBoxed(stack);
  }

 private:
  Policy policy_;
};

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
#define NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  std::map<Policy, std::vector<const char*>> lists;
  lists[Policy::kLower] = {AT_FORALL_LOWER_PRECISION_FP(NAME)};
  lists[Policy::kFloat] = {AT_FORALL_FP32(NAME)};
  lists[Policy::kFloatResult] = {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)};
  lists[Policy::kWidest] = {AT_FORALL_PROMOTE(NAME)};
  for (auto& [policy, names] : lists)
    for (const char* name : names)
      library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Autocast>(policy)));
}

// A backend with NCCL's use of streams. nccl.py moves the data.

using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// It holds its tensors until it is waited for. Waiting holds up the current stream, and not the host.
class Work final : public c10d::Work {
 public:
  Work(int stream, c10::Device device, Tensors results, Tensors held, bool is_barrier)
      : stream_(as_stream(stream, device)), done_(record(stream)), results_(results.begin(), results.end()),
        held_(std::move(held)), is_barrier_(is_barrier) {}
  ~Work() override {
    for (Tensor& tensor : held_) c10::getDeviceAllocator(kType)->recordStream(tensor.storage().data_ptr(), stream_);
  }

  bool isCompleted() override { return query(done_); }
  bool isSuccess() const override { return true; }
  Tensors result() override { return results_; }
  void synchronize() override { wait(kNoTimeout); }
  bool wait(std::chrono::milliseconds) override {
    int stream = current_stream(stream_.device());
    sim::wait(stream, done_);
    held_.clear();
    if (is_barrier_) sim::synchronize(record(stream), label("barrier", stream));
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    c10::StreamGuard guard(stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream_.device()});
    future->markCompleted(c10::IValue(results_));
    return future;
  }

 private:
  c10::Stream stream_;
  Clock done_;
  Tensors results_, held_;
  bool is_barrier_;
};

class Communicator : public c10d::Backend {
 public:
  Communicator(int rank, int size, py::object carrier) : Backend(rank, size), carrier_(carrier.release()) {}

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return launched_; }
  void shutdown() override { tell("close"); }
  void abort() override { tell("abort"); }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    bool root = options.rootRank == rank_;
    return launch("broadcast", root ? Tensors() : tensors, tensors, options.asyncOp, {}, options.rootRank);
  }
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return launch("all_reduce", tensors, tensors, options.asyncOp, options.reduceOp);
  }
  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    bool root = options.rootRank == rank_;
    return launch("reduce", root ? tensors : Tensors(), tensors, options.asyncOp, options.reduceOp, options.rootRank);
  }
  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return launch("all_gather_list", outputs.at(0), inputs, options.asyncOp);
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    check_sizes(outputs, inputs);
    return launch("all_gather", outputs, inputs, options.asyncOp);
  }
  WorkPointer _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }
  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    check_sizes(inputs, outputs);
    return launch("reduce_scatter", outputs, inputs, options.asyncOp, options.reduceOp);
  }
  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    TORCH_CHECK_VALUE(int(outputs.size()) == size_ && int(inputs.size()) == size_, "give one tensor for each rank");
    return launch("all_to_all", outputs, inputs, options.asyncOp);
  }
  WorkPointer alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                            std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) override {
    TORCH_CHECK_VALUE(output.is_contiguous() && input.is_contiguous(), "Tensors must be contiguous");
    Tensors outputs = part_for_each_rank(output, output_rows), inputs = part_for_each_rank(input, input_rows);
    return alltoall(outputs, inputs, options);
  }
  // An all-to-all in which only the root sends.
  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    Tensors nothing(size_, outputs.at(0).new_empty({0})), received = nothing;
    received.at(options.rootRank) = outputs[0];
    return launch("all_to_all", received, options.rootRank == rank_ ? inputs.at(0) : nothing, options.asyncOp);
  }
  // And one in which only the root receives.
  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    Tensors nothing(size_, inputs.at(0).new_empty({0})), sent = nothing;
    sent.at(options.rootRank) = inputs[0];
    return launch("all_to_all", options.rootRank == rank_ ? outputs.at(0) : nothing, sent, options.asyncOp);
  }
  WorkPointer send(Tensors& tensors, int peer, int) override {
    if (!batch_) return launch("send", {}, tensors, true, {}, peer, {peer});
    batch_->sent.push_back(tensors.at(0));
    batch_->sent_to.push_back(peer);
    return nullptr;
  }
  WorkPointer recv(Tensors& tensors, int peer, int) override {
    if (!batch_) return launch("recv", tensors, {}, true, {}, peer, {peer});
    batch_->received.push_back(tensors.at(0));
    batch_->received_from.push_back(peer);
    return nullptr;
  }
  // The sends and receives of a batch are one launch, so none of them waits for another.
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPointer endCoalescing() override {
    Batch batch = *std::exchange(batch_, std::nullopt);
    std::vector<int> peers = batch.sent_to;
    peers.insert(peers.end(), batch.received_from.begin(), batch.received_from.end());
    if (peers.empty()) return c10::make_intrusive<Work>(stream_, device_, Tensors(), Tensors(), false);
    return launch("batch", batch.received, batch.sent, true, {}, 0, peers);
  }
  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    Tensors token{at::zeros({1}, at::device(kType))};
    if (!options.asyncOp) return launch("barrier", token, token, true)->wait(), nullptr;
    return launch("barrier", token, token, true);
  }

 private:
  struct Batch {
    Tensors sent, received;
    std::vector<int> sent_to, received_from;
  };

  // As in torch, a lone send or receive has a stream for its pair of ranks.
  int stream_for(const std::string& kind, int peer) {
    if (kind != "send" && kind != "recv") return stream_;
    if (!pair_streams_.count(peer)) pair_streams_[peer] = new_stream();
    return pair_streams_[peer];
  }

  void tell(const char* what) {
    py::gil_scoped_acquire gil;
    carrier_.attr(what)();
  }

  void check_sizes(const Tensors& wholes, const Tensors& parts) const {
    for (size_t at = 0; at < wholes.size(); ++at) {
      TORCH_CHECK_TYPE(wholes[at].dtype() == parts[at].dtype(), "input tensor must be the same type as the output");
      TORCH_CHECK_VALUE(wholes[at].numel() == parts[at].numel() * size_, "the whole must be world_size times a part");
    }
  }

  Tensors part_for_each_rank(const Tensor& whole, const std::vector<int64_t>& rows) const {
    if (!rows.empty()) return whole.split_with_sizes(rows);
    TORCH_CHECK(whole.size(0) % size_ == 0, "Tensor's dim 0 does not divide equally across group size");
    return whole.tensor_split(size_);
  }

  // In place, an all-gather does not write this rank's part.
  static void spare_own_part(std::vector<Touch>& touches) {
    Touch part = touches[0], whole = touches[1];
    if (part.block != whole.block || part.start < whole.start || part.stop > whole.stop) return;
    touches = {part, {part.block, whole.start, part.start, true}, {part.block, part.stop, whole.stop, true}};
    std::erase_if(touches, [](const Touch& touch) { return touch.start == touch.stop; });
  }

  // What each rank sends, on a ring.
  double bytes_sent(const std::string& kind, const Tensors& inputs) const {
    double bytes = 0, others = size_ - 1;
    for (const Tensor& tensor : inputs) bytes += tensor.nbytes();
    if (kind == "send" || kind == "recv" || kind == "batch") return bytes;
    if (kind == "all_to_all") return bytes - inputs[rank_].nbytes();
    if (kind.starts_with("all_gather")) return bytes * others;
    return bytes * others / size_ * (kind == "all_reduce" ? 2 : 1);
  }

  // An asynchronous collective runs on the communicator's stream, after the caller's. Any other runs on the caller's.
  // Sends and receives have `peers`: one for each input, and then one for each output.
  WorkPointer launch(const std::string& kind, Tensors outputs, Tensors inputs, bool asynchronous,
                     c10d::ReduceOp op = {}, int root = 0, std::vector<int> peers = {}) {
    c10::Device device = device_ = (inputs.empty() ? outputs : inputs).at(0).device();
    int stream = stream_for(kind, root);
    Launch launch{nullptr, current_stream(device), {}, Engine::kNetwork, bytes_sent(kind, inputs)};
    Tensors held, aliases[2];
    for (bool write : {false, true})
      for (const Tensor& tensor : write ? outputs : inputs) {
        TORCH_CHECK_VALUE(device.type() == kType && tensor.device() == device, "Tensors must be on one device");
        TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
        TORCH_CHECK_TYPE(!tensor.is_complex() && tensor.scalar_type() != at::kShort,
                         "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
        add_touch(launch, tensor, write);
        aliases[write].push_back(on_host(tensor));
        held.push_back(tensor);
      }
    if (kind == "all_gather" && launch.touches.size() == 2) spare_own_part(launch.touches);
    tell("connect");
    if (asynchronous) wait(stream, record(std::exchange(launch.stream, stream)));
    launch.label = label(kind, launch.stream);
    double factor = 1;
    if (auto* given = dynamic_cast<c10d::PreMulSumSupplement*>(op.supplement_.get())) factor = given->double_factor;
    {
      py::gil_scoped_acquire gil;
      if (peers.empty()) ++launched_;
      carrier_.attr("submit")(commit_collective(launch), kind, aliases[true], aliases[false], int(op.op_), factor, root,
                              peers, *launch.label);
    }
    if (!asynchronous) return nullptr;
    return c10::make_intrusive<Work>(stream, device, outputs.empty() ? inputs : outputs, held, kind == "barrier");
  }

  py::handle carrier_;  // never released, since a backend may die on a thread without the GIL
  int stream_ = new_stream();
  std::map<int, int> pair_streams_;
  c10::Device device_{kType, 0};  // of the latest launch
  std::optional<Batch> batch_;
  std::atomic<uint64_t> launched_ = 0;
};

}  // namespace
}  // namespace sim

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace sim;
  py::class_<Communicator, c10d::Backend, c10::intrusive_ptr<Communicator>>(module, "Communicator")
      .def(py::init<int, int, py::object>());
  module.attr("DEVICES") = kDevices;
  module.def("register_kernel", register_kernel);
  module.def("default_generator", [](int device) { return at::Generator(default_generator(device)); });
  module.def("start", start);
  module.def("finish", finish);
  module.def("counts", counts);
  module.def("seconds", [] { return everything().seconds; });
  module.def("take_races", take_races);
  module.def("set_capacity", set_capacity);
  module.def("set_speed", set_speed);
}
