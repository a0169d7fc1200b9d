#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <string>

// A temporary folder.
class Folder {
 public:
  Folder() : path_((std::filesystem::temp_directory_path() / "offstep test XXXXXX").string()) {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot make " + path_);
  }
  ~Folder() {
    std::error_code unused;
    std::filesystem::remove_all(path_, unused);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  const char* path() const { return path_.c_str(); }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  std::set<std::string> names() const {
    std::set<std::string> found;
    for (const auto& entry : std::filesystem::directory_iterator(path_)) {
      found.insert(entry.path().filename().string());
    }
    return found;
  }

  std::string read(const std::string& name) const {
    std::ostringstream contents;
    contents << std::ifstream(*this / name).rdbuf();
    return contents.str();
  }

  void write(const std::string& name, const std::string& contents) const {
    std::ofstream(*this / name) << contents;
  }

 private:
  std::string path_;
};
