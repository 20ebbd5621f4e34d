#include "cli/io/python.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <mutex>

#include "cli/io/descriptor.h"
#include "cli/io/exit.h"
#include "cli/io/paths.h"
#include "cli/io/platform.h"

namespace epweave {
namespace {

// Answers with an offset and what is wrong there, or with an empty line and the mask.
constexpr const char* kMask = R"(
import re, sys, tokenize
source = sys.stdin.buffer.read()
try:
    name, _ = tokenize.detect_encoding(lambda: b"# coding: " + sys.argv[1].encode())
    text = source.decode(name)
    mask = re.sub("[^\0-\x7f]+", lambda run: "_" * len(run[0].encode(name)), text).encode()
    in_place = len(mask) == len(source) and text.isascii() == source.isascii()
    answer = b"\n" + mask if in_place else b"0 cannot be edited byte by byte"
except UnicodeDecodeError as error:
    answer = b"%d does not have this byte" % error.start
except (SyntaxError, LookupError, UnicodeError):
    answer = b"0 is not one that Python can read"
sys.stdout.buffer.write(b"\0" + answer)
)";

// Answers with its own path, if its epweave package belongs to the program that asks.
constexpr const char* kOwner = R"(
import sys
sys.path = [place for place in sys.path if place]
import os
from epweave._binary import binary_path
if os.path.samefile(binary_path(), sys.argv[1]):
    os.write(1, b"\0" + os.fsencode(sys.executable))
)";

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::string output_of(std::vector<std::string> command, std::string_view input) {
  // Without pipe2, another thread's child could inherit our end of the input and keep it open.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  const std::array<int, 2> in = open_pipe().value_or(std::array{-1, -1});
  const std::array<int, 2> out = open_pipe().value_or(std::array{-1, -1});
  Descriptor their_input(in[0]);
  Descriptor writer(in[1]);
  const Descriptor reader(out[0]);
  Descriptor their_output(out[1]);
  if (!writer.is_open() || !reader.is_open()) return {};
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_adddup2(&actions, their_input.get(), STDIN_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, their_output.get(), STDOUT_FILENO);
  ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t child = 0;
  const int failure = ::posix_spawnp(&child, command[0].c_str(), &actions, nullptr,
                                     pointers_to(command).data(), environment_entries());
  ::posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) return {};
  their_input.reset(-1);
  their_output.reset(-1);
  while (!input.empty()) {
    const ssize_t count = ::write(writer.get(), input.data(), input.size());
    if (count <= 0) break;
    input.remove_prefix(count);
  }
  writer.reset(-1);
  std::string output;
  std::array<char, 4096> part{};
  for (ssize_t count = 0; (count = ::read(reader.get(), part.data(), part.size())) > 0;) {
    output.append(part.data(), count);
  }
  ::waitpid(child, nullptr, 0);
  return output;
}

}  // namespace

std::optional<std::string> ask_python(const std::vector<std::string>& arguments,
                                      std::string_view input) {
  const std::string beside = concat(folder_of(program_path().value_or("/")), "python3");
  for (const std::string& python : {beside, std::string("python3")}) {
    std::vector<std::string> command{python};
    command.insert(command.end(), arguments.begin(), arguments.end());
    const std::string output = output_of(std::move(command), input);
    const std::size_t start = output.find('\0');
    if (start != std::string::npos) return output.substr(start + 1);
  }
  return std::nullopt;
}

std::string mask_with_python(std::string_view source, const std::string& encoding) {
  const std::string answer = ask_python({"-I", "-S", "-c", kMask, encoding}, source)
                                 .value_or("0 is read by python3, and none was found");
  if (answer.starts_with('\n')) return answer.substr(1);
  std::size_t digits = 0;
  const std::size_t offset = std::stoul(answer, &digits);
  throw SourceError(codes::kEncoding, offset,
                    concat("the declared encoding '", encoding, '\'', answer.substr(digits)));
}

void hand_over_to_python(const std::vector<std::string>& arguments) {
  if (const auto python = ask_python({"-c", kOwner, program_path().value_or("")})) {
    std::vector<std::string> command{*python, "-m", "epweave"};
    command.insert(command.end(), arguments.begin(), arguments.end());
    ::execv(python->c_str(), pointers_to(command).data());
  }
  throw UsageError(concat("no python3 beside this program or on PATH has its epweave package; run ",
                          "`python -m epweave ", arguments[0], "` with the Python that does"));
}

}  // namespace epweave
