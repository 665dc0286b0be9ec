// Runs PyPTO's cost model on a task graph in which each task has a given length.
//
// The first argument names the graph's JSON file, and the second a file for the modelled cycles.

#include <cstdint>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

// PyPTO 0.2.0's wheel has no header for these.
namespace npu::tile_fwk {
class Function;
}

namespace CostModel {

struct SimSys {
  bool IsDeadlock() const;
  uint64_t GetCycles() const;
};

struct CostModelInterface {
  int BuildCostModel(std::vector<std::string>& arguments);
  void Submit(std::vector<npu::tile_fwk::Function*>& functions, bool is_root, std::string first);
  void Run();

  std::shared_ptr<SimSys> system;
  char parser;
};

}  // namespace CostModel

int main(int, char** files) {
  std::vector<std::string> arguments = {"-s", "Model.simulationFixedLatencyTask=true",
                                        "Model.fixedLatencyTaskInfoPath=" + std::string(files[1])};
  std::vector<npu::tile_fwk::Function*> none;
  CostModel::CostModelInterface model;
  model.BuildCostModel(arguments);
  model.Submit(none, true, "");
  model.Run();
  std::ofstream(files[2]) << model.system->GetCycles();
  return model.system->IsDeadlock();
}
