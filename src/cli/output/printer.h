#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/build/build_file.h"
#include "cli/build/invocation.h"
#include "cli/build/summary.h"
#include "cli/io/console.h"

namespace epweave {

// One output format. It is given the files one at a time, in order.
class Printer {
 public:
  virtual ~Printer() = default;
  virtual void add(const FileResult& result) = 0;
  virtual void finish(const Summary& summary) = 0;
};

struct PrinterSetup {
  Invocation invocation;
  Console results;  // Standard output, unless a patch or a source text goes there.
  Console messages;
  bool quiet = false;
};

std::unique_ptr<Printer> text_printer(const PrinterSetup& setup);
std::unique_ptr<Printer> json_printer(const PrinterSetup& setup);
std::unique_ptr<Printer> github_printer(const PrinterSetup& setup);
std::unique_ptr<Printer> sarif_printer(const PrinterSetup& setup);

// The file's findings, and for a preview one that marks the pending change. For the formats that
// can say nothing but findings.
std::vector<Finding> annotations_of(const FileResult& result, const Invocation& invocation);

}  // namespace epweave
