// Runs a program for etx, which talks to it over standard input and output. `runners/session.py` is the other side.
//
// A number is 8 bytes, little-endian. Bytes follow their count, and so do the items of a list. The runner starts with a
// greeting and its process id. Each reply starts with a status, and if that is not 0, has only a reason after it.
//
//   load:  threads, whether state is shared, program, method names  ->  nanoseconds
//   run:   0, method name, tensors                                  ->  tensors, which also have their strides
//   time:  nanoseconds to go on for, method name, tensors           ->  bytes of memory, nanoseconds of each call
//   count: 0, method name, tensors                                  ->  nothing, but marks for `counter.c`
//
// A tensor is its type, its rank, its sizes and its bytes. If a load needs a backend that the runner lacks, the runner
// replies kNoBackend with that backend's name. It then waits for the bytes of a shared library, and goes on loading.
#include <dlfcn.h>
#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>
#include <executorch/runtime/platform/runtime.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <thread>

#include "compat.h"
#include "phone_settings.h"

namespace {

using ::executorch::aten::ScalarType;
using ::executorch::extension::Module;
using ::executorch::runtime::Error;
using ::executorch::runtime::EValue;

enum Request : uint64_t { kLoad, kRun, kTime, kCount };
enum Status : uint64_t { kDone, kFailed, kNoBackend, kNoKernel };
constexpr size_t kFewestTimes = 6, kMostTimes = 100000;

struct Failure {
  Status status;
  std::string reason;
};

void check(Error error) {
  if (error != Error::Ok) throw Failure{error == Error::OperatorMissing ? kNoKernel : kFailed, to_string(error)};
}

FILE* replies;

void receive(void* place, size_t size) {
  if (std::fread(place, 1, size, stdin) != size) _exit(0);
}

uint64_t receive_number() {
  uint64_t number;
  receive(&number, sizeof number);
  return number;
}

// Aligned for any use in place, and with room after it: XNNPACK reads a little past the end.
struct Bytes {
  size_t size = receive_number();
  std::unique_ptr<char, void (*)(void*)> data{static_cast<char*>(aligned_alloc(128, (size / 128 + 2) * 128)), free};

  Bytes() {
    if (!data) {
      std::fprintf(stderr, "There is no memory for %zu bytes.\n", size);
      _exit(1);
    }
    receive(data.get(), size);
    std::memset(data.get() + size, 0, 128);
  }
};

std::string receive_text() {
  const Bytes bytes;
  return {bytes.data.get(), bytes.size};
}

void send(uint64_t number) { std::fwrite(&number, sizeof number, 1, replies); }

void send(const void* data, size_t size) {
  send(size);
  if (size) std::fwrite(data, 1, size, replies);
}

void send_tensor(const ::executorch::aten::Tensor& tensor) {
  send(static_cast<uint64_t>(tensor.scalar_type()));
  send(tensor.dim());
  for (auto size : tensor.sizes()) send(size);
  for (auto stride : tensor.strides()) send(stride);
  send(tensor.const_data_ptr(), tensor.nbytes());
}

template <typename Number>
void send_scalar(ScalarType type, Number value) {
  send(static_cast<uint64_t>(type));
  send(0);
  send(&value, sizeof value);
}

void send_outputs(const std::vector<EValue>& outputs) {
  for (const EValue& output : outputs) {
    if (!output.isTensor() && !output.isScalar()) throw Failure{kFailed, "an output is no tensor and no number"};
  }
  send(kDone);
  send(outputs.size());
  for (const EValue& output : outputs) {
    if (output.isTensor()) send_tensor(output.toTensor());
    if (output.isInt()) send_scalar(ScalarType::Long, output.toInt());
    if (output.isDouble()) send_scalar(ScalarType::Double, output.toDouble());
    if (output.isBool()) send_scalar(ScalarType::Bool, output.toBool());
  }
}

uint64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

int64_t resident_bytes() {
  long pages = 0;
  if (FILE* file = std::fopen("/proc/self/statm", "r")) {
    if (std::fscanf(file, "%*d %ld", &pages) != 1) pages = 0;
    std::fclose(file);
  }
  return pages * sysconf(_SC_PAGESIZE);
}

std::unique_ptr<Bytes> program;
std::unique_ptr<Module> module;
int64_t resident_at_start;

// Asks etx for a plugin's delegate, and loads it from memory, so that no file is left on a board.
void link_delegate(const std::string& backend) {
  send(kNoBackend);
  send(backend.data(), backend.size());
  std::fflush(replies);
  const Bytes library;
  // The file stays open, since the loader would take a second library at the same path for this one.
  FILE* file = fdopen(memfd_create("delegate", 0), "w");
  if (!file || std::fwrite(library.data.get(), 1, library.size, file) != library.size || std::fflush(file)) {
    throw Failure{kFailed, "the library of " + backend + " could not be stored: " + std::strerror(errno)};
  }
  if (!dlopen(("/proc/self/fd/" + std::to_string(fileno(file))).c_str(), RTLD_NOW)) {
    throw Failure{kFailed, "the library of " + backend + " could not be linked: " + dlerror()};
  }
  if (!::executorch::runtime::get_backend_class(backend.c_str())) {
    throw Failure{kFailed, "the plugin's delegate does not register " + backend};
  }
}

void load() {
  const uint64_t threads = receive_number(), shares_state = receive_number();
  if (threads) ::executorch::extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(threads);
  resident_at_start = resident_bytes();
  program = std::make_unique<Bytes>();
  std::vector<std::string> names(receive_number());
  for (std::string& name : names) name = receive_text();

  uint64_t start = now();
  check(::etx::use_phone_settings());
  auto loader = std::make_unique<::executorch::extension::BufferDataLoader>(program->data.get(), program->size);
  module = std::make_unique<Module>(std::move(loader), nullptr, nullptr, nullptr, nullptr, shares_state != 0);
  check(module->load(::executorch::runtime::Program::Verification::InternalConsistency));
  for (const std::string& name : names) {
    const auto meta = module->method_meta(name);
    check(meta.error());
    for (size_t index = 0; index < meta->num_backends(); ++index) {
      const char* backend = meta->get_backend_name(index).get();
      if (::executorch::runtime::get_backend_class(backend)) continue;
      const uint64_t asked = now();
      link_delegate(backend);
      start += now() - asked;  // An app has its delegates linked already.
    }
    check(module->load_method(name));
  }
  const uint64_t taken = now() - start;
  send(kDone);
  send(taken);
}

struct Call {
  uint64_t nanoseconds = receive_number();
  std::string method = receive_text();
  std::vector<Bytes> contents;
  std::vector<::executorch::extension::TensorPtr> tensors;
  std::vector<EValue> inputs;

  Call() {
    for (uint64_t left = receive_number(); left; --left) {
      const auto type = static_cast<ScalarType>(receive_number());
      std::vector<::executorch::aten::SizesType> sizes(receive_number());
      for (auto& size : sizes) size = receive_number();
      tensors.push_back(::executorch::extension::from_blob(contents.emplace_back().data.get(), sizes, type));
      inputs.emplace_back(*tensors.back());
    }
  }

  std::vector<EValue> operator()() const {
    auto outputs = module->execute(method, inputs);
    check(outputs.error());
    return std::move(*outputs);
  }
};

void time(const Call& call) {
  std::vector<uint64_t> times;
  int64_t memory = 0;
  for (uint64_t end = 0; times.size() < kFewestTimes || (now() < end && times.size() < kMostTimes);) {
    const uint64_t start = now();
    call();
    times.push_back(now() - start);
    if (times.size() == 1) {
      memory = std::max<int64_t>(resident_bytes() - resident_at_start, program->size);
      end = now() + call.nanoseconds;
    }
  }
  send(kDone);
  send(memory);
  send(times.size());
  for (uint64_t taken : times) send(taken);
}

void mark() { syscall(SYS_getppid, 0x657478); }

// Two instructions a turn, by which the counter is checked.
[[gnu::noinline]] void marked_loop(uint64_t turns) {
  mark();
#if defined(__aarch64__)
  asm volatile("1: subs %0, %0, 1\n b.ne 1b" : "+r"(turns) : : "cc");
#endif
  mark();
}

void count(const Call& call) {
  call();  // The first call binds symbols and sets the kernels up.
  syscall(SYS_getppid, 0);
  for (volatile uint64_t turns = 1000; turns <= 2000; turns = turns + 1000) marked_loop(turns);
  mark();
  call();
  mark();
  send(kDone);
}

// When etx has gone, or the connection to it, even a call that never returns must end.
void leave_with_the_caller() {
  pollfd requests{STDIN_FILENO, POLLRDHUP, 0};
  while (poll(&requests, 1, -1) < 1) {
  }
  _exit(0);
}

}  // namespace

int main(int argc, char** argv) {
  // All that it needs is in memory by now, so even a loss of power leaves no file behind.
  if (std::error_code ignored; argc == 3 && !std::strcmp(argv[1], "--remove")) {
    std::filesystem::remove_all(argv[2], ignored);
  }
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  replies = fdopen(dup(STDOUT_FILENO), "w");
  dup2(STDERR_FILENO, STDOUT_FILENO);  // What a kernel prints is no reply.
  std::thread(leave_with_the_caller).detach();
  ::executorch::runtime::runtime_init();

  std::fputs("\netx runner 1\n", replies);
  send(getpid());
  while (std::fflush(replies) == 0) {
    try {
      const uint64_t request = receive_number();
      if (request == kLoad) load();
      if (request == kRun) send_outputs(Call()());
      if (request == kTime) time(Call());
      if (request == kCount) count(Call());
    } catch (const Failure& failure) {
      send(failure.status);
      send(failure.reason.data(), failure.reason.size());
    }
  }
  _exit(0);
}
