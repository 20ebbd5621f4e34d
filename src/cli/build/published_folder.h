#pragma once

#include <string>
#include <vector>

#include "cli/build/package_copy.h"
#include "session/session.h"

namespace epweave {

// The folder of `rewrite --out`. Its build.json lists the files that epweave wrote there.
class PublishedFolder {
 public:
  // Looks at what is there now. Throws Error if it holds anything that is not listed.
  PublishedFolder(const std::string& path, PackageFiles files, std::string plan_digest);

  [[nodiscard]] bool is_current() const { return is_current_; }
  [[nodiscard]] bool holds(const std::string& real_file) const;
  // Listed files that have changed since.
  [[nodiscard]] const std::vector<std::string>& edited() const { return edited_; }

  // Swaps in a complete new folder. Throws Error, with the old one as it was.
  void publish(const Snapshot& snapshot) const;

 private:
  std::string shown_;
  std::string path_;  // Absolute and real, without a final slash.
  PackageFiles files_;
  std::string plan_digest_;
  std::vector<std::string> existing_;
  std::vector<std::string> edited_;
  bool is_current_ = false;
};

}  // namespace epweave
