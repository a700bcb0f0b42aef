// Nocgroup is runc for a Docker or Podman that may not touch the machine's cgroups. It
// takes the request for one out of a container's bundle, since Docker has no
// setting for that, and then becomes runc.
package main

import (
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
)

func main() {
	if i := slices.Index(os.Args, "--bundle"); i > 0 {
		must(dropCgroup(filepath.Join(os.Args[i+1], "config.json")))
	}
	must(os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin")) // Podman passes none
	runc, err := exec.LookPath("runc")
	must(err)
	must(syscall.Exec(runc, append([]string{"runc", "--rootless=true"}, os.Args[1:]...), os.Environ()))
}

func dropCgroup(file string) error {
	text, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var spec, linux map[string]json.RawMessage
	must(json.Unmarshal(text, &spec))
	must(json.Unmarshal(spec["linux"], &linux))
	delete(linux, "cgroupsPath")
	delete(linux, "resources")
	spec["linux"], err = json.Marshal(linux)
	must(err)
	text, err = json.Marshal(spec)
	must(err)
	return os.WriteFile(file, text, 0o644)
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
