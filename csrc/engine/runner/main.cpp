// The process that runs launches. Its arguments are two descriptors: a socket, and a file that
// holds each launch's tensors. pypto_ops/sim/_runner.py describes the requests and replies.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <iomanip>
#include <thread>

#include "runner/fault.h"
#include "runner/launch.h"

namespace engine {
namespace {

int channel, tensor_file;

// A private copy of a program's file: a launch writes to it.
class Program {
 public:
  explicit Program(const std::string& path) {
    const int file = open(path.c_str(), O_RDONLY);
    struct stat status;
    if (file < 0 || fstat(file, &status)) fault("cannot open ", path);
    bytes_ = status.st_size;
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    close(file);
  }
  ~Program() { munmap(data_, bytes_); }

  ProgramHeader* header() const { return static_cast<ProgramHeader*>(data_); }

 private:
  void* data_;
  size_t bytes_;
};

template <class T>
T next(std::istream& request) {
  T value;
  request >> value;
  return value;
}

std::string next_text(std::istream& request) {
  std::string text;
  request >> std::quoted(text);
  return text;
}

std::vector<npu::tile_fwk::DevTensorData> map_arguments(std::istream& request,
                                                        DeviceMemory& memory) {
  std::vector<uint64_t> ends(next<size_t>(request));
  uint64_t offset = 0;
  for (uint64_t& end : ends) {
    const auto bytes = next<uint64_t>(request);
    end = memory.map(tensor_file, offset, bytes);
    offset += bytes;
  }
  std::vector<npu::tile_fwk::DevTensorData> tensors(next<size_t>(request));
  for (auto& tensor : tensors) {
    const std::string name = next_text(request);
    const uint64_t end = ends[next<size_t>(request)];
    tensor.address = end - next<uint64_t>(request);
    memory.arguments.push_back({name, tensor.address, next<uint64_t>(request),
                                next<uint64_t>(request), next<bool>(request)});
    request >> tensor.shape.dimSize;
    for (int axis = 0; axis < tensor.shape.dimSize; ++axis) request >> tensor.shape.dim[axis];
  }
  return tensors;
}

std::string serve(std::istream& request) {
  const Program program(next_text(request));
  const std::string library = next_text(request);
  void* tasks = library.empty() ? nullptr : dlopen(library.c_str(), RTLD_NOW);
  if (!library.empty() && !tasks) fault(dlerror());
  const bool has_values = next<bool>(request);
  DeviceMemory memory(program.header()->needed_workspace(), next<uint64_t>(request), has_values);
  const auto tensors = map_arguments(request, memory);
  const Counts counts = launch(program.header(), tasks, memory, tensors);

  std::ostringstream reply;
  reply << "done " << counts.tasks << ' ' << counts.steps << ' ' << memory.workspace_bytes;
  for (const Argument& argument : memory.arguments) {
    reply << ';' << argument.is_read;
    for (const auto& [start, end] : argument.written()) reply << ' ' << start << ' ' << end;
  }
  return reply.str();
}

// The control flow uses plain pointers, which only the guard pages can stop.
void on_stray_pointer(int number, siginfo_t* information, void*) {
  const auto address = reinterpret_cast<uint64_t>(information->si_addr);
  if (device_memory) fault("out-of-bounds scalar access to ", device_memory->describe(address));
  signal(number, SIG_DFL);
}

void exit_with_the_caller() {
  pollfd hang_up{channel, 0, 0};
  while (poll(&hang_up, 1, -1) <= 0) continue;
  _exit(0);
}

}  // namespace

void report_fault(const std::string& message) {
  std::fflush(stdout);
  dprintf(channel, "fault %s\n", message.c_str());
  _exit(1);
}

}  // namespace engine

int main(int, char** arguments) {
  using namespace engine;
  channel = std::stoi(arguments[1]);
  tensor_file = std::stoi(arguments[2]);
  signal(SIGINT, SIG_IGN);
  struct sigaction action{};
  action.sa_sigaction = on_stray_pointer;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  std::thread(exit_with_the_caller).detach();

  FILE* requests = fdopen(channel, "r");
  char* line = nullptr;
  for (size_t capacity = 0; getline(&line, &capacity, requests) > 0;) {
    std::istringstream request(line);
    dprintf(channel, "%s\n", serve(request).c_str());
  }
  _exit(0);
}
