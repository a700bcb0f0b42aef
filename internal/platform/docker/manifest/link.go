package manifest

import (
	"path/filepath"

	"github.com/berth/berth/internal/manifest/model"
)

// Project is what a Compose file declares, with the files that go with it.
type Project struct {
	// path is that of its first file, and parts those of the files that it merges or includes.
	path  string
	parts []string
	// circular is set if it includes itself by way of another. Neither then stands for the other.
	circular bool
	// shared is set if each of its files leads to it.
	shared    bool
	workloads []model.Workload
	warnings  []model.Finding
}

func absolute(path string) string {
	path, _ = filepath.Abs(path) // without a working directory, no file is read
	return path
}

// within returns the path that a project in dir means by name.
func within(dir, name string) string {
	if filepath.IsAbs(name) {
		return name
	}
	return filepath.Join(dir, name)
}

// Link returns the workloads and warnings of the projects. Each counts once,
// and a file that is part of another project only as that has loaded it.
func Link(projects []Project) (workloads []model.Workload, findings []model.Finding) {
	partOf, merged := map[string]bool{}, map[string]bool{}
	for _, p := range projects {
		for _, path := range p.parts {
			partOf[path] = partOf[path] || path != p.path && !p.circular
		}
	}
	for _, p := range projects {
		if partOf[p.path] || merged[p.path] {
			continue
		}
		merged[p.path] = p.shared
		workloads, findings = append(workloads, p.workloads...), append(findings, p.warnings...)
	}
	return workloads, findings
}
