#pragma once

#include <string_view>

#include "engine/rewriter.h"

namespace epweave {

inline bool is_notebook_name(std::string_view name) { return name.ends_with(".ipynb"); }

// Gives a Jupyter notebook's Python cells to `transform` as one module, and returns the outcome in
// terms of the notebook's own bytes. Throws Error if it is no notebook.
SourceOutcome transform_notebook(std::string_view notebook, const Transform& transform);

}  // namespace epweave
