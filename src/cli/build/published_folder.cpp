#include "cli/build/published_folder.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "cli/build/build_report.h"
#include "cli/io/descriptor.h"
#include "cli/io/disk.h"
#include "cli/io/output_files.h"
#include "cli/io/paths.h"
#include "cli/io/platform.h"
#include "contract/error.h"
#include "contract/json.h"

namespace epweave {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifest = "build.json";

bool is_bytecode(std::string_view name) {
  return name.ends_with(".pyc") && folder_of(name).ends_with("__pycache__/");
}

// Anything but a plain file gets a mark that no listed name has.
void list_files(const std::string& root, const std::string& inside,
                std::vector<std::string>& names) {
  for (const FolderEntry& entry : list_folder(concat(root, '/', inside))) {
    const std::string name = inside + entry.name;
    if (entry.kind == FileKind::kFolder) {
      list_files(root, name + '/', names);
    } else if (!is_bytecode(name)) {
      names.push_back(entry.kind == FileKind::kFile ? name : name + " (a link or special file)");
    }
  }
  std::ranges::sort(names);
}

struct Manifest {
  std::map<std::string, std::string> digests;
  std::string plan_digest;
};

Manifest read_manifest(const std::string& path) {
  Manifest manifest;
  try {
    const JsonField root = parse_json(FileReader().read(path), codes::kForeignFiles);
    root.expect_format(kBuildReportKind, kBuildReportFormat);
    for (const auto& [name, digest] : root["files"].members())
      manifest.digests[name] = digest.string();
    if (root.has("plan_digest")) manifest.plan_digest = root["plan_digest"].string();
  } catch (const Error& error) {
    throw Error(error.code(), concat(relative_path(path), ": ", error.what()));
  }
  return manifest;
}

// Leaves the old folder, if there was one, under the draft's name.
void swap_in(const std::string& draft, const std::string& target) {
  if (::rename(draft.c_str(), target.c_str()) == 0) return;
  if (exchange_names(draft, target)) return;
  // Some file systems cannot exchange two names.
  const std::string aside = draft + ".old";
  if (::rename(target.c_str(), aside.c_str()) != 0) {
    throw system_failure(codes::kCannotPublish, "cannot move the old folder aside");
  }
  if (::rename(draft.c_str(), target.c_str()) != 0) {
    const int reason = errno;
    ::rename(aside.c_str(), target.c_str());
    errno = reason;
    throw system_failure(codes::kCannotPublish, "cannot move the new folder into place");
  }
  ::rename(aside.c_str(), draft.c_str());
}

// Removes only what is named, so a file that arrived meanwhile survives with its folder.
void remove_known(const fs::path& folder, const std::string& inside,
                  const std::vector<std::string>& names) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = inside + entry.path().filename().string();
    if (fs::is_directory(entry.symlink_status(ignored))) {
      remove_known(entry.path(), name + '/', names);
    } else if (is_bytecode(name) || std::ranges::count(names, name) > 0) {
      fs::remove(entry.path(), ignored);
    }
  }
  fs::remove(folder, ignored);
}

}  // namespace

PublishedFolder::PublishedFolder(const std::string& path, PackageFiles files,
                                 std::string plan_digest)
    : shown_(path),
      path_(real_path(path).value_or(absolute_path(path))),
      files_(std::move(files)),
      plan_digest_(std::move(plan_digest)) {
  if (path_.size() > 1 && path_.ends_with('/')) path_.pop_back();
  if (kind_of(path_) == FileKind::kMissing) return;
  if (kind_of(path_) != FileKind::kFolder) {
    throw Error(codes::kForeignFiles, concat('`', shown_, "` is not a folder"));
  }
  const std::string manifest_path = concat(path_, '/', kManifest);
  const Manifest manifest =
      kind_of(manifest_path) == FileKind::kFile ? read_manifest(manifest_path) : Manifest();
  list_files(path_, "", existing_);
  is_current_ = manifest.plan_digest == plan_digest_ && existing_.size() == files_.size() + 1;
  for (const std::string& name : existing_) {
    if (name == kManifest) continue;
    const auto listed = manifest.digests.find(name);
    if (listed == manifest.digests.end()) {
      throw Error(codes::kForeignFiles,
                  concat('`', shown_, "` holds `", name, "`, which epweave did not write"));
    }
    const std::string content(FileReader().read(concat(path_, '/', name)));
    if (digest_of(content) != listed->second) edited_.push_back(name);
    const auto wanted = files_.find(name);
    is_current_ = is_current_ && wanted != files_.end() && wanted->second == content;
  }
}

bool PublishedFolder::holds(const std::string& real_file) const {
  return real_file.starts_with(as_folder(path_));
}

void PublishedFolder::publish(const Snapshot& snapshot) const {
  PackageFiles all = files_;
  all[std::string(kManifest)] = build_manifest(snapshot, plan_digest_, files_);

  const std::string draft = concat(folder_of(path_), ".epweave-", ::getpid(), ".tmp");
  std::error_code error;
  fs::create_directories(folder_of(path_), error);
  if (!fs::create_directory(draft, error)) {
    throw Error(codes::kCannotPublish, concat("cannot create a folder beside `", shown_, "`: ",
                                              error ? error.message() : "its name is taken"));
  }
  try {
    for (const auto& [name, content] : all) {
      fs::create_directories(concat(draft, '/', folder_of(name)), error);
      create_file(concat(draft, '/', name), content);
    }
    swap_in(draft, path_);
  } catch (const Error& failure) {
    fs::remove_all(draft, error);
    throw Error(codes::kCannotPublish, failure.what());
  }
  remove_known(draft, "", existing_);
}

}  // namespace epweave
