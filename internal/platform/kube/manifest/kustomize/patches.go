package kustomize

import (
	"os"
	"path/filepath"
	"slices"

	"sigs.k8s.io/kustomize/api/konfig"

	"github.com/berth/berth/internal/yamldoc"
)

func patchLists() []string {
	return []string{"patches", "patchesJson6902", "patchesStrategicMerge", "replacements", "transformers"}
}

// patchFiles returns the paths that a Kustomization's patches may be in.
func patchFiles(kustomization yamldoc.Node) (paths []string) {
	for _, key := range patchLists() {
		for _, item := range kustomization.Peek(key).Children() {
			if item.IsMap() {
				item = item.Peek("path")
			}
			if item.IsScalar() {
				paths = append(paths, filepath.Join(filepath.Dir(item.Source().File), item.Text()))
			}
		}
	}
	return paths
}

// PatchedBy returns the Kustomization that has a file as a patch, or "". Kustomize
// takes patches only from a Kustomization's own folder and those below it.
func PatchedBy(file string) (kustomization string) {
	file, _ = filepath.Abs(file) // without a working directory nothing is found
	for below, dir := file, filepath.Dir(file); dir != below && kustomization == ""; below, dir = dir, filepath.Dir(dir) {
		for _, name := range konfig.RecognizedKustomizationFileNames() {
			eachDocument(filepath.Join(dir, name), func(doc yamldoc.Node) {
				if slices.Contains(patchFiles(doc), file) {
					kustomization = doc.Source().File
				}
			})
		}
	}
	return kustomization
}

// eachDocument passes over a file that is missing or malformed, which is for kustomize to refuse.
func eachDocument(path string, visit func(yamldoc.Node)) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return
	}
	if data, err := yamldoc.ReadFile(path); err == nil {
		_ = yamldoc.Each(path, data, visit)
	}
}
