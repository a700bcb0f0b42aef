package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/cli"
	"github.com/compose-spec/compose-go/v2/consts"

	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/yamldoc"
)

// maxFiles limits how often a project may include or extend a file.
const maxFiles = 10000

// filesOf returns the files that docker compose merges when it is run in a folder.
func filesOf(dir string, vars fileVariables) (paths []string) {
	list := vars.values[consts.ComposeFilePath]
	// The environment's is for the working directory, and not for each folder below it.
	if !vars.fromFile[consts.ComposeFilePath] && absolute(dir) != absolute(".") {
		list = ""
	}
	if list != "" {
		vars.used[consts.ComposeFilePath] = true
		for name := range strings.SplitSeq(list, cmp.Or(vars.values[consts.ComposePathSeparator], string(os.PathListSeparator))) {
			paths = append(paths, within(dir, name))
		}
		return paths
	}
	for _, names := range [][]string{cli.DefaultFileNames, cli.DefaultOverrideFileNames} {
		i := slices.IndexFunc(names, func(name string) bool { return isFile(filepath.Join(dir, name)) })
		if i < 0 {
			break
		}
		paths = append(paths, filepath.Join(dir, names[i]))
	}
	return paths
}

func isFile(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// Argument is one thing that the user has named: a folder, a file, or files to merge.
type Argument struct {
	// Number tells it from the others.
	Number int
	// IsFile is set if the user has named files, and not their folder.
	IsFile bool
	// Excludes reports whether a file is to be left out. It may be nil.
	Excludes  func(path string) bool
	Variables *Variables
}

// folderFiles returns the files of a folder's project that are not excluded.
func (a Argument) folderFiles(dir string, vars fileVariables) []string {
	paths := filesOf(dir, vars)
	if a.Excludes != nil {
		paths = slices.DeleteFunc(paths, a.Excludes)
	}
	return paths
}

// Read reads a Compose file, as a part of its folder's project if it is one. It has every
// service, whatever its profiles, and warns of what it had to leave out. A mistake fails doc.
func (a Argument) Read(doc yamldoc.Node) []Project {
	file := filepath.Clean(doc.Source().File)
	dir := filepath.Dir(file)
	vars, err := a.Variables.forFolder(dir)
	if doc.Abort(err); err != nil {
		return nil
	}
	paths := a.folderFiles(dir, vars)
	if !slices.Contains(paths, file) {
		e := newExcerpt([]string{file}, vars)
		e.argument, e.dir, e.line = a, dir, doc.Source().Line
		if e.addFile(doc, scope{dir, vars}); doc.Failed() {
			return nil
		}
		p, err := e.project(doc.Source())
		doc.Abort(err)
		return []Project{p}
	}
	whole, err := a.readFiles(dir, paths)
	if doc.Abort(err); err != nil || !a.IsFile || len(paths) == 1 || paths[0] != file {
		return []Project{whole}
	}
	// A named file may be run with -f, so the files that would lie over it must not hide its ports.
	alone, err := a.readFiles(dir, paths[:1])
	doc.Abort(err)
	if !slices.ContainsFunc(alone.workloads, factsOf(whole.workloads...).lack) {
		return []Project{whole}
	}
	return []Project{alone, whole}
}

// ReadFolder reads the project that a folder's .env names, whose files may lie elsewhere. It reports whether there is one.
func (a Argument) ReadFolder(dir string) (Project, bool, error) {
	vars, err := a.Variables.forFolder(dir)
	if err != nil || vars.values[consts.ComposeFilePath] == "" { // the .env may be another program's
		return Project{}, false, nil //nolint:nilerr // a Compose file beside it gets that error
	}
	paths := a.folderFiles(dir, vars)
	if len(paths) == 0 {
		return Project{}, false, nil
	}
	p, err := a.readFiles(dir, paths)
	return p, err == nil, err
}

// ReadMerged reads files as docker compose does if each is given with -f.
func (a Argument) ReadMerged(paths []string) (Project, error) {
	return a.readFiles(filepath.Dir(paths[0]), paths)
}

// readFiles merges files, for a docker compose that is run in dir.
func (a Argument) readFiles(dir string, paths []string) (Project, error) {
	vars, err := a.Variables.forFolder(dir)
	home := filepath.Dir(paths[0])
	if err == nil && home != dir {
		vars, err = a.Variables.addDotEnv(vars, home)
	}
	if err != nil {
		return Project{}, err
	}
	e := newExcerpt(paths, vars)
	e.argument, e.dir = a, dir
	for _, path := range paths {
		if err := e.merge(path, scope{home, vars}); errors.Is(err, fs.ErrNotExist) {
			return Project{}, yamldoc.Source{File: path}.Errorf("COMPOSE_FILE names this file, which does not exist")
		} else if err != nil {
			return Project{}, err
		}
	}
	return e.project(yamldoc.Source{File: paths[0]})
}

// scope is what a file's paths and variables mean. An included file has its own.
type scope struct {
	dir  string
	vars fileVariables
}

// documents returns those of a file, which is parsed once.
func (e *excerpt) documents(path string) ([]yamldoc.Node, error) {
	if e.opened++; e.opened > maxFiles {
		return nil, fmt.Errorf("the project refers to files more than %d times, which is the limit", maxFiles)
	}
	if docs, known := e.parsed[path]; known {
		return docs, nil
	}
	if _, err := os.Stat(path); err == nil && !isFile(path) {
		return nil, errors.New("it is not a file")
	}
	var docs []yamldoc.Node
	data, err := yamldoc.ReadFile(path)
	if err == nil {
		err = yamldoc.Each(path, data, func(doc yamldoc.Node) { docs = append(docs, doc) })
	}
	if err == nil {
		e.parsed[path] = docs
	}
	return docs, err
}

// merge lays a file over those before it.
func (e *excerpt) merge(path string, s scope) error {
	docs, err := e.documents(path)
	for i := 0; err == nil && i < len(docs); i++ {
		err = docs[i].Try(func() { e.addFile(docs[i], s) })
	}
	if err == nil {
		e.parts = append(e.parts, absolute(path))
	}
	return err
}

func (e *excerpt) addFile(doc yamldoc.Node, s scope) {
	e.including = append(e.including, absolute(doc.Source().File))
	defer func() { e.including = e.including[:len(e.including)-1] }()
	for _, item := range doc.Get("include").Items() {
		e.include(item, s)
	}
	if name := doc.Get("name"); name.Exists() && len(e.including) == 1 {
		e.name, _, _ = s.vars.expand(name.Text())
	}
	services := newMap()
	for _, service := range doc.Get("services").Entries() {
		if e.places[service.Key()] == nil {
			e.places[service.Key()] = &servicePlaces{source: service.Source(), entries: map[portKey]entry{}}
		}
		put(services, service.Key(), serviceCopy{e, s, doc, services, e.places[service.Key()], 0}.of(service))
	}
	if !doc.Failed() {
		root := newMap()
		put(root, "services", services)
		e.files = append(e.files, root)
	}
}

// include merges the files of an item of include, with the variables that it has.
func (e *excerpt) include(item yamldoc.Node, outer scope) {
	names := item
	if item.IsMap() {
		names = item.Get("path")
	}
	paths := e.paths(names, outer)
	if len(paths) == 0 {
		return
	}
	inner := scope{dir: cmp.Or(append(e.paths(item.Peek("project_directory"), outer), filepath.Dir(paths[0]))...)}
	envFiles := e.paths(item.Peek("env_file"), outer)
	if len(envFiles) == 0 {
		envFiles = []string{filepath.Join(inner.dir, ".env")}
	}
	var err error
	inner.vars, err = outer.vars.over(envFiles...)
	for i := 0; err == nil && i < len(paths); i++ {
		if slices.Contains(e.including, absolute(paths[i])) {
			e.circular, err = true, errors.New("it includes this file")
		} else {
			err = e.merge(paths[i], inner)
		}
	}
	e.warnUnread(item, err)
}

// paths returns the files that a value, or a list of them, names.
func (e *excerpt) paths(n yamldoc.Node, s scope) (paths []string) {
	for _, item := range append(n.Children(), n) {
		if !item.IsScalar() {
			continue
		}
		if name, ok := e.expand(item, s); ok {
			paths = append(paths, within(s.dir, name))
		}
	}
	return paths
}

func (e *excerpt) warnUnread(at yamldoc.Node, err error) {
	if err != nil {
		e.warnings = append(e.warnings, model.NotRead.At(at.Source(), "the file that this names cannot be read, so its ports are left out: %.300v", err))
	}
}

// stackName matches the usual names of a file for docker stack deploy. As a part of a longer word, such as full-stack, "stack" says nothing.
var stackName = regexp.MustCompile(`(?i)(^|[._-])swarm[._-]|(^|\.|docker-)stack\.`)
