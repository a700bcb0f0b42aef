// Package kustomize builds kustomizations with kustomize's own library, and no
// network or plugins, and finds the file and line of what comes out.
package kustomize

import (
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"

	"sigs.k8s.io/kustomize/api/konfig"
	"sigs.k8s.io/kustomize/api/krusty"
	"sigs.k8s.io/kustomize/api/resmap"
	"sigs.k8s.io/kustomize/api/types"
	"sigs.k8s.io/kustomize/kyaml/filesys"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// Is reports whether a file has a kustomization's name.
func Is(path string) bool {
	return slices.Contains(konfig.RecognizedKustomizationFileNames(), filepath.Base(path))
}

// Roots returns those of the kustomizations that are to be built: neither a component, nor another's base.
func Roots(paths []string) []string {
	used := map[string]bool{}
	for _, path := range paths {
		var k types.Kustomization
		if data, err := yamldoc.ReadFile(path); err != nil || k.Unmarshal(data) != nil {
			continue // its build says why
		}
		dir := realPath(filepath.Dir(path))
		used[dir] = used[dir] || k.Kind == types.ComponentKind
		for _, list := range folderLists(&k) {
			for _, entry := range *list {
				used[realPath(within(dir, entry))] = true
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return used[realPath(filepath.Dir(path))] })
}

// folderLists are the lists in which an entry may be a folder, or a repository that kustomize would clone.
func folderLists(k *types.Kustomization) []*[]string {
	return []*[]string{&k.Resources, &k.Bases, &k.Components, &k.Generators, &k.Transformers, &k.Validators} //nolint:staticcheck // users' files still have bases
}

func within(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// realPath is how kustomize names a file.
func realPath(path string) string {
	path, _ = filepath.Abs(path) // without a working directory, reading it fails too
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

// Result is what a build has read, and left out.
type Result struct {
	// Files is empty unless it was built.
	Files    []string
	Warnings []model.Finding
}

// Build calls visit with each object of a kustomization. One that kustomize cannot build
// here is a warning, and a mistake in a file an error. Nothing else may use HTTP or print meanwhile.
func Build(path string, visit func(yamldoc.Node)) (Result, error) {
	files := &files{FileSystem: filesys.MakeFsOnDisk(), shownRoot: filepath.Dir(path), root: realPath(filepath.Dir(path)), docs: map[string][]yamldoc.Node{}, data: map[string]bool{}}
	objects, err := run(files)
	if files.mistake != nil {
		return Result{}, files.mistake
	}
	if err != nil {
		warning := model.NotRead.At(yamldoc.Source{File: path}, "kustomize cannot build this here, so its files are planned as they stand, without its patches: %.400s", files.cause(err))
		return Result{Warnings: append(files.warnings, warning)}, nil
	}
	places := newPlacer(files, yamldoc.Source{File: path})
	for _, object := range objects.Resources() {
		origin, _ := object.GetOrigin() // without one, the kustomization stands for it
		if origin != nil && origin.Path != "" {
			places.object(object.YNode(), realPath(within(files.root, origin.Path)))
		} else if origin != nil {
			places.generated(object.YNode(), realPath(within(files.root, origin.ConfiguredIn)))
		} else {
			places.object(object.YNode(), "")
		}
		if err := yamldoc.VisitPlaced(places.all, object.YNode(), visit); err != nil {
			return Result{}, err
		}
	}
	result := Result{Warnings: files.warnings}
	for _, file := range files.read {
		result.Files = append(result.Files, files.shown(file))
	}
	return result, nil
}

func run(files *files) (objects resmap.ResMap, err error) {
	// The library fetches a path that is a URL with the default client, and has no option against that.
	online := http.DefaultTransport
	http.DefaultTransport = offline{}
	defer func() {
		http.DefaultTransport = online
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	defer silence()()
	options := krusty.MakeDefaultOptions()
	options.LoadRestrictions = types.LoadRestrictionsNone // as Flux builds
	return krusty.MakeKustomizer(options).Run(files, files.root)
}

type offline struct{}

func (offline) RoundTrip(*http.Request) (*http.Response, error) {
	return nil, errors.New("plan fetches nothing")
}
