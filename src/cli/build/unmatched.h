#pragma once

#include <deque>
#include <set>
#include <vector>

#include "cli/build/build_file.h"
#include "cli/build/invocation.h"

namespace epweave {

// Notes which declarations, records and planned classes a run used, to report the rest when it
// ends.
class Unmatched {
 public:
  void add(const FileResult& result);
  // One result for each settings, records or plan file that has unused entries. They point into
  // this.
  std::vector<FileResult> results(const Invocation& invocation);

 private:
  void add_result(const std::string& path, std::vector<Finding> findings,
                  std::vector<std::string> entries, std::vector<FileResult>& results);

  std::vector<const Project*> projects_;
  std::set<const Declaration*> declarations_;
  std::set<const BlockRecord*> records_;
  std::set<std::string> classes_;
  std::deque<Source> sources_;
};

}  // namespace epweave
