package plan

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// StdinName is what findings call the standard input.
const StdinName = "stdin"

// ReadInput reads the file at path, or stdin for "-". It returns the name for findings.
func ReadInput(path string, stdin io.Reader) (name string, data []byte, err error) {
	if path == "-" {
		data, err = yamldoc.ReadAll(stdin)
		return StdinName, data, err
	}
	data, err = yamldoc.ReadFile(path)
	return path, data, err
}

// Gather reads files, folders and "-" into r, each file once. One that cannot
// be read becomes a finding, so that the others are still planned.
func Gather(r *manifest.Reader, paths []string, stdin io.Reader) manifest.Set {
	var failures []model.Finding
	seen := map[string]bool{}
	read := func(path string, named bool, err error) {
		if seen[filepath.Clean(path)] {
			return
		}
		seen[filepath.Clean(path)] = true
		var data []byte
		if err == nil {
			path, data, err = ReadInput(path, stdin)
		}
		if err == nil && len(bytes.TrimSpace(data)) == 0 && named {
			failures = append(failures, model.EmptyInput.At(yamldoc.Source{File: path}, "the input is empty; check the command that was to write it"))
		}
		if err == nil {
			err = r.Add(path, data)
		}
		if err != nil {
			failures = append(failures, unreadable(path, err))
		}
	}
	for _, path := range paths {
		if info, err := os.Stat(path); path != "-" && err == nil && info.IsDir() {
			walk(path, func(path string, err error) { read(path, false, err) })
		} else {
			read(path, true, nil)
		}
	}
	set := r.Set()
	set.Findings = append(set.Findings, failures...)
	return set
}

func unreadable(path string, err error) model.Finding {
	if placed, ok := errors.AsType[*yamldoc.Error](err); ok {
		return model.Unreadable.At(placed.Source, "%v", placed.Err)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return model.Unreadable.At(yamldoc.Source{File: path}, "%v", err)
}

// walk visits the manifests under a folder, passing over what is hidden.
func walk(folder string, visit func(path string, err error)) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		visit(folder, err)
	}
	for _, entry := range entries {
		path := filepath.Join(folder, entry.Name())
		switch {
		case strings.HasPrefix(entry.Name(), "."):
		case entry.IsDir():
			walk(path, visit)
		case slices.Contains([]string{".yaml", ".yml", ".json", ".hcl", ".nomad"}, strings.ToLower(filepath.Ext(path))):
			// Reading a pipe that happens to lie here would never end.
			if info, err := os.Stat(path); err != nil || info.Mode().IsRegular() {
				visit(path, err)
			}
		}
	}
}

// FromConfig returns the workloads of a berth.yaml.
func FromConfig(file config.File) manifest.Set {
	var set manifest.Set
	for _, w := range file.Workloads {
		out := model.Workload{Name: w.Name, Source: w.Source, Platform: model.Berth, Service: w.Service, Labels: w.Labels}
		for i, port := range w.Ports {
			out.Ports = append(out.Ports, model.Port{Port: port, Source: w.PortSources[i]})
		}
		if w.Sidecar != nil {
			out.Ports = append(out.Ports, model.Port{Port: w.Sidecar.ClaimPort(w.Service), Source: w.Source})
		}
		set.Workloads = append(set.Workloads, out)
	}
	return set
}
