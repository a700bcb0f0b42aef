package manifest

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/berth/berth/internal/manifest/model"
)

// Project is what a Compose file declares, with the files that go with it.
type Project struct {
	// path is that of its first file, and parts those of the files that it merges or includes. All are absolute.
	path  string
	parts []string
	// roots are the files that docker compose would be given, in dir. Line is zero unless it is only one document of a file.
	roots []string
	dir   string
	line  int
	// opens are all the files that were opened for it.
	opens    []string
	argument Argument
	// circular is set if it includes itself by way of another. Neither then stands for the other.
	circular  bool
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

// Files returns those that were read for the project.
func (p Project) Files() []string { return p.opens }

// identity is the same for projects that are made of the same files.
func (p Project) identity() string {
	var paths []string
	for _, path := range p.roots {
		paths = append(paths, absolute(path))
	}
	return fmt.Sprintf("%q:%d", paths, p.line)
}

// Link returns the workloads and warnings of the projects, each of which counts once,
// and warns of the files that would change them if they were merged.
func Link(projects []Project, fragments []Fragment) (workloads []model.Workload, findings []model.Finding) {
	projects = distinct(projects)
	users := usersOf(projects)
	var repeats []model.Workload
	for i, p := range projects {
		findings = append(findings, p.warnings...)
		if !slices.ContainsFunc(users[p.path], func(user int) bool { return user != i && !projects[user].circular }) {
			workloads = append(workloads, p.workloads...)
			continue
		}
		// Another project has these services too, and they are no rivals of themselves.
		for _, w := range p.workloads {
			w.Build = p.dir + p.identity()
			repeats = append(repeats, w)
		}
	}
	workloads = append(workloads, repeats...)
	return workloads, append(findings, warnOfUnmerged(projects, fragments, workloads)...)
}

// usersOf returns, for each file, the indexes of the projects that merge or include it.
func usersOf(projects []Project) map[string][]int {
	users := map[string][]int{}
	for i, p := range projects {
		for _, path := range p.parts {
			users[path] = append(users[path], i)
		}
	}
	return users
}

// distinct drops repeats, and each project whose files are all parts of another in the same named folder.
func distinct(projects []Project) (kept []Project) {
	users := usersOf(projects)
	inArgument, inAny := map[string]bool{}, map[string]bool{}
	for _, p := range projects {
		identity := p.identity()
		covers := func(user int) bool {
			o := projects[user]
			return o.argument.Number == p.argument.Number && !o.circular && o.identity() != identity &&
				!slices.ContainsFunc(p.roots, func(path string) bool { return !slices.Contains(o.parts, absolute(path)) }) &&
				// Two that merge the same files in another order must not drop each other.
				(len(o.parts) > len(p.parts) || p.line > 0)
		}
		here, anywhere := fmt.Sprint(p.argument.Number, identity), absolute(p.dir)+identity
		if inArgument[here] || !p.argument.IsFile && slices.ContainsFunc(users[p.path], covers) {
			continue
		}
		if inArgument[here] = true; !inAny[anywhere] {
			inAny[anywhere], kept = true, append(kept, p)
		}
	}
	return kept
}
