#include "cli/planning/installed_package.h"

#include "cli/io/python.h"
#include "text/strings.h"

namespace epweave {
namespace {

// `code` sets `path`, or raises.
std::string path_from_python(std::string_view code, const std::string& argument) {
  // The working directory may be a downloaded model's, so nothing is imported from it.
  const std::string script =
      concat("import os, sys\nsys.path = [place for place in sys.path if place]\n", code,
             R"(os.write(1, b"\0" + os.fsencode(path) + b"\0"))");
  const std::string answer = ask_python({"-c", script, argument}).value_or("");
  return answer.substr(0, answer.find('\0'));  // A hook may print at exit too.
}

}  // namespace

std::string installed_transformers() {
  return path_from_python(
      "import importlib.util\n"
      "path = os.path.dirname(importlib.util.find_spec(sys.argv[1]).origin)\n",
      "transformers");
}

std::string cached_config(const std::string& hub_name) {
  return path_from_python(
      "import huggingface_hub\n"
      "path = huggingface_hub.try_to_load_from_cache(sys.argv[1], 'config.json')\n",
      hub_name);
}

}  // namespace epweave
