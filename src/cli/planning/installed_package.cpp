#include "cli/planning/installed_package.h"

#include "cli/io/python.h"

namespace epweave {

std::string installed_transformers() {
  // The working directory may be a downloaded model's, so nothing is imported from it.
  constexpr const char* kQuestion = R"(
import sys
sys.path = [place for place in sys.path if place]
import importlib.util, os
origin = importlib.util.find_spec("transformers").origin
os.write(1, b"\0" + os.fsencode(os.path.dirname(origin)) + b"\0")
)";
  const std::string answer = ask_python({"-c", kQuestion}).value_or("");
  return answer.substr(0, answer.find('\0'));  // A hook may print at exit too.
}

}  // namespace epweave
