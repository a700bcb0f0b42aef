package plan

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/bmatcuk/doublestar/v4"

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

// CheckGlob refuses a pattern that [Gather] cannot exclude by.
func CheckGlob(pattern string) error {
	if !doublestar.ValidatePattern(pattern) {
		return fmt.Errorf("%q is not a glob; check its brackets and braces", pattern)
	}
	return nil
}

// Gather reads files, folders and "-" into r, each as if it were the only one, and leaves
// out what a glob of exclude matches. A file that cannot be read becomes a finding,
// so that the others are still planned.
func Gather(r *manifest.Reader, paths, exclude []string, stdin io.Reader) manifest.Set {
	g := gatherer{reader: r, exclude: exclude, stdin: stdin, named: map[string]bool{}, read: map[string]bool{}, warned: map[string]bool{}}
	// A file that is named is read as such, even if a folder before it holds it too.
	byFolder := map[string][]string{}
	for _, path := range paths {
		if path = filepath.Clean(path); !g.named[path] && path != "-" && !g.excluded(path, path) {
			byFolder[filepath.Dir(path)] = append(byFolder[filepath.Dir(path)], path)
		}
		g.named[path] = true
	}
	layers := map[string][]string{}
	for dir, files := range byFolder {
		layers[dir] = r.Layers(files)
	}
	done := map[string]bool{}
	for _, path := range paths {
		switch clean := filepath.Clean(path); {
		case done[clean]:
		case slices.Contains(layers[filepath.Dir(clean)], clean):
			merged := layers[filepath.Dir(clean)]
			g.readLayers(merged)
			for _, layer := range merged {
				done[layer] = true
			}
		default:
			g.readArgument(path)
			done[clean] = true
		}
	}
	set := r.Set()
	set.Findings = append(set.Findings, g.findings...)
	for _, wasRead := range g.read {
		if wasRead {
			set.Files.Read++
		} else {
			set.Files.Skipped++
		}
	}
	return set
}

type gatherer struct {
	reader  *manifest.Reader
	exclude []string
	stdin   io.Reader
	named   map[string]bool
	// queue has one argument's files, in order.
	queue []string
	// warned has the charts whose host ports have been warned of.
	warned map[string]bool
	// read holds each file that was met, and whether it was read as a manifest.
	read     map[string]bool
	findings []model.Finding
}

// skip counts a file as skipped until it is read.
func (g *gatherer) skip(path string) { g.count(path, false) }

func (g *gatherer) count(path string, wasRead bool) {
	path = filepath.Clean(path)
	g.read[path] = g.read[path] || wasRead
}

func (g *gatherer) readLayers(paths []string) {
	g.reader.Begin(false, nil)
	err := g.reader.AddLayers(paths)
	if err != nil {
		g.findings = append(g.findings, unreadable(paths[0], err))
	}
	for _, path := range paths {
		g.count(path, err == nil)
	}
}

func (g *gatherer) readArgument(path string) {
	g.queue = nil
	if info, err := os.Stat(path); path != "-" && err == nil && info.IsDir() {
		g.reader.Begin(true, g.excludesUnder(path))
		g.walk(path)
	} else if g.skip(path); !g.excluded(path, path) {
		g.reader.Begin(false, g.excludesUnder(filepath.Dir(path)))
		g.queue = []string{path}
	}
	g.readQueue()
}

// readQueue builds the kustomizations first, since their patches and bases mean nothing by themselves.
// Files with other suffixes come last, since a manifest may turn out to include them.
func (g *gatherer) readQueue() {
	for _, path := range manifest.Kustomizations(g.queue) {
		if err := g.reader.AddKustomization(path); err != nil {
			g.findings = append(g.findings, unreadable(path, err))
		}
	}
	for _, usual := range []bool{true, false} {
		for _, path := range g.queue {
			switch {
			case manifestName.MatchString(path) != usual:
			case g.reader.HasRead(path):
				g.count(path, true)
			case g.named[filepath.Clean(path)]:
				g.readNamed(path)
			default:
				g.readFound(path)
			}
		}
	}
}

func (g *gatherer) add(path, name string, data []byte) error {
	isManifest, err := g.reader.Add(name, data)
	g.count(path, isManifest)
	return err
}

func (g *gatherer) notef(code model.Code, at yamldoc.Source, format string, args ...any) {
	g.findings = append(g.findings, code.At(at, format, args...))
}

func (g *gatherer) readNamed(path string) {
	name, data, err := ReadInput(path, g.stdin)
	if err == nil && len(bytes.TrimSpace(data)) == 0 {
		g.notef(model.EmptyInput, yamldoc.Source{File: name}, "the input is empty; check the command that was to write it")
	}
	if err == nil {
		err = g.add(path, name, data)
	}
	if err != nil {
		g.findings = append(g.findings, unreadable(name, err))
	}
}

// excluded reports whether a glob matches a path as it is shown, its part
// below the folder that was named, or its last name.
func (g *gatherer) excluded(path, below string) bool {
	for _, pattern := range g.exclude {
		pattern = filepath.ToSlash(filepath.Clean(pattern))
		for _, name := range []string{filepath.Clean(path), below, filepath.Base(path)} {
			if doublestar.MatchUnvalidated(pattern, filepath.ToSlash(name)) {
				return true
			}
		}
	}
	return false
}

// excludesUnder returns a function that reports whether a file is excluded, or a folder between it and root.
func (g *gatherer) excludesUnder(root string) func(path string) bool {
	return func(path string) bool {
		below, err := filepath.Rel(root, path)
		if err != nil {
			return g.excluded(path, path)
		}
		for ; below != "." && filepath.Base(below) != ".."; below = filepath.Dir(below) {
			if g.excluded(filepath.Join(root, below), below) {
				return true
			}
		}
		return false
	}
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

// FromConfig returns the workloads of a berth.yaml.
func FromConfig(file config.File) manifest.Set {
	set := manifest.Set{Files: manifest.FileCount{Read: 1}}
	for _, w := range file.Workloads {
		out := model.Workload{Name: w.Name, Source: w.Source, Platform: model.Berth, Service: w.Service, Labels: w.Labels}
		for i, port := range w.Ports {
			out.Ports = append(out.Ports, model.Port{Port: port, Source: w.PortSources[i]})
		}
		if w.Sidecar != nil {
			out.Ports = append(out.Ports, model.Port{Port: w.Sidecar.ClaimPort(w.Service), Source: w.Source})
		}
		set.Workloads = append(set.Workloads, out)
		// Only a warning, since the file may be meant for another host.
		_, err := w.FindProgram(filepath.Dir(w.Source.File))
		if missing, ok := errors.AsType[*yamldoc.Error](err); ok {
			set.Findings = append(set.Findings, model.ProgramMissing.At(missing.Source, "%v", missing.Err))
		}
	}
	return set
}
