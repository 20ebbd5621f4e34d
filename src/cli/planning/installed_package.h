#pragma once

#include <string>

namespace epweave {

// The folder of the transformers that Python would import, or empty. It asks the Python that is
// installed beside this program, and then the one on PATH. Neither imports the package.
std::string installed_transformers();

// The path of a model's config.json in the Hub's local cache, or empty. It downloads nothing.
std::string cached_config(const std::string& hub_name);

}  // namespace epweave
