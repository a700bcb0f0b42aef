package kustomize

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/kustomize/api/types"
	"sigs.k8s.io/kustomize/kyaml/filesys"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// files is the disk as one build sees it. Each file is held to Berth's limits
// and kept for its lines, and a kustomization loses what would need the network or Helm.
type files struct {
	filesys.FileSystem
	// root is the real path of the folder that is built, and shownRoot the user's name for it.
	root, shownRoot string
	// read has the real paths in the order of reading, and docs their documents.
	read []string
	docs map[string][]yamldoc.Node
	// data marks the files that generators take as they are.
	data     map[string]bool
	warnings []model.Finding
	// mistake is the first in a file. The library would keep only its text.
	mistake error
}

func (f *files) shown(path string) string {
	below, err := filepath.Rel(f.root, path)
	if err != nil {
		return path
	}
	return filepath.Join(f.shownRoot, below)
}

// ReadFile implements [filesys.FileSystem].
func (f *files) ReadFile(path string) ([]byte, error) {
	path = realPath(path)
	if info, err := os.Stat(path); f.data[path] && err != nil {
		return nil, nil // a file of secrets is rarely in the repository
	} else if err != nil || !info.Mode().IsRegular() {
		return nil, cmp.Or(err, error(&os.PathError{Op: "read", Path: path, Err: os.ErrInvalid}))
	}
	data, err := yamldoc.ReadFile(path)
	if err != nil || f.data[path] {
		return data, err
	}
	text, err := yamldoc.Text(f.shown(path), data)
	if _, known := f.docs[path]; !known && err == nil {
		f.read, f.docs[path] = append(f.read, path), nil
		err = yamldoc.Each(f.shown(path), text, func(doc yamldoc.Node) { f.docs[path] = append(f.docs[path], doc) })
	}
	if f.mistake = cmp.Or(f.mistake, err); err != nil || !Is(path) {
		return text, err
	}
	return f.local(path, text)
}

// remote matches what kustomize would clone or download.
var remote = regexp.MustCompile(`(?i)^(git::)?([a-z+]+://|[a-z][a-z0-9-]*@|github\.com[/:])`)

// local returns a kustomization that needs nothing but files, and marks its objects with theirs.
func (f *files) local(path string, text []byte) ([]byte, error) {
	var k types.Kustomization
	if k.Unmarshal(text) != nil || len(f.docs[path]) == 0 {
		return text, nil // the library says what is wrong
	}
	dir, doc := filepath.Dir(path), f.docs[path][0]
	leaveOut := func(at yamldoc.Node, what string) {
		f.warnings = append(f.warnings, model.NotRead.At(at.Source(), "%s; to plan its ports too: kustomize build --enable-helm %s | berth plan -f berth.yaml -", what, f.shownRoot))
	}
	for _, list := range folderLists(&k) {
		var kept []string
		for _, entry := range *list {
			if !remote.MatchString(entry) {
				kept = append(kept, entry)
			} else if f.Exists(within(dir, entry)) {
				kept = append(kept, "./"+entry)
			} else {
				leaveOut(doc.Find(nil, func(n yamldoc.Node) bool { return n.IsScalar() && n.Text() == entry }), "this remote base is not fetched")
			}
		}
		*list = kept
	}
	if len(k.HelmCharts)+len(k.HelmChartInflationGenerator) > 0 {
		leaveOut(doc.Find(nil, func(n yamldoc.Node) bool { return strings.HasPrefix(n.Key(), "helmChart") }), "this Helm chart is not rendered")
		k.HelmCharts, k.HelmChartInflationGenerator = nil, nil
	}
	for _, g := range k.ConfigMapGenerator {
		f.markData(dir, g.KvPairSources)
	}
	for _, g := range k.SecretGenerator {
		f.markData(dir, g.KvPairSources)
	}
	k.BuildMetadata = []string{types.OriginAnnotations}
	k.FixKustomization()
	return json.Marshal(k)
}

func (f *files) markData(dir string, from types.KvPairSources) {
	for _, source := range slices.Concat(from.FileSources, from.EnvSources, []string{from.EnvSource}) {
		f.data[realPath(within(dir, source[strings.Index(source, "=")+1:]))] = source != ""
	}
}
