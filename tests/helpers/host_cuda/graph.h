// A captured graph: kernels with the addresses that they read and write.
#pragma once

#include "running.h"

namespace host_cuda {

void overwrite(const Storage& target, const Storage& source) {
  std::memcpy(target.mutable_data(), source.data(), std::min(target.nbytes(), source.nbytes()));
}

class Graph {
 public:
  bool is_void = false;

  // A real capture runs nothing. This one needs the results' forms, so it runs the kernel and later undoes that.
  Stack note(Launch launch, const std::vector<Tensor>& written) {
    InsideAKernel inside;
    for (const Tensor& tensor : written) {
      Storage before(Storage::use_byte_size_t(), tensor.storage().nbytes(), c10::GetCPUAllocator());
      overwrite(before, tensor.storage());
      overwritten_.emplace_back(tensor.storage(), before);
    }
    uint64_t offset = launch.generator ? launch.generator->get_offset() : 0;
    Stack results = launch.run();
    if (launch.generator) launch.generator->set_offset(offset);

    Node node{launch};
    std::vector<Tensor> operands = tensors_in(launch.arguments);
    for (const Tensor& result : tensors_in(results)) {
      bool is_new = std::ranges::none_of(operands, [&](const Tensor& own) { return own.is_alias_of(result); });
      node.results.push_back(is_new ? result.storage() : Storage());
    }
    nodes_.push_back(node);
    return results;
  }

  // Memory that is allocated during the capture belongs to the graph's pool.
  void own(const Tensor& tensor) { pool_.push_back(tensor.storage()); }

  void end() {
    for (; !overwritten_.empty(); overwritten_.pop_back()) {
      overwrite(overwritten_.back().first, overwritten_.back().second);
    }
    scramble();
  }

  // Fills the graph's memory with NaN, as another graph of its pool may.
  void scramble() const {
    for (const Storage& storage : pool_) std::memset(storage.mutable_data(), 0xFF, storage.nbytes());
  }

  void replay() const {
    for (const Node& node : nodes_) {
      std::vector<Tensor> found = tensors_in(node.launch.run());
      for (size_t place = 0; place < found.size(); place++) {
        if (node.results[place]) overwrite(node.results[place], found[place].storage());
      }
    }
  }

  // Returns a line for each kernel, with its name and the dtype of its first operand.
  std::string operators() const {
    std::string lines;
    for (const Node& node : nodes_) {
      lines += c10::str(name_of(node.launch.op), " ", tensors_in(node.launch.arguments)[0].scalar_type(), "\n");
    }
    return lines;
  }

 private:
  struct Node {
    Launch launch;
    std::vector<Storage> results;  // A result that is an operand has no storage here.
  };

  std::vector<Node> nodes_;
  std::vector<Storage> pool_;
  std::vector<std::pair<Storage, Storage>> overwritten_;
};

// Other threads use other streams, so a capture does not see their work.
thread_local Graph* capturing = nullptr;

bool is_capturing_here() { return capturing != nullptr; }

// A failed capture leaves this set, until a sound one ends (pytorch#171263).
std::atomic<bool> is_generator_capturing = false;

}  // namespace host_cuda
