#pragma once

#include <string>

namespace epweave {

// The folder of the transformers that Python would import, or empty. It asks the Python that is
// installed beside this program, and then the one on PATH. Neither imports the package.
std::string installed_transformers();

}  // namespace epweave
