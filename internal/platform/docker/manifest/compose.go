// Package manifest reads Compose files, through Compose's own loader.
package manifest

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/yamldoc"
)

// Matches reports whether doc is a Compose file. Other files have a map of
// services too, so it must have no key but Compose's, or be named as one.
func Matches(doc yamldoc.Node) bool {
	if !doc.Peek("services").IsMap() && !doc.Peek("include").IsList() {
		return false
	}
	if strings.Contains(strings.ToLower(filepath.Base(doc.Source().File)), "compose") {
		return true
	}
	keys := []string{"version", "name", "services", "include", "networks", "volumes", "secrets", "configs", "models"}
	foreignKey := func(n yamldoc.Node) bool { return !slices.Contains(keys, n.Key()) && !strings.HasPrefix(n.Key(), "x-") }
	isService := func(n yamldoc.Node) bool {
		return n.Peek("image").IsScalar() || n.Peek("build").Exists() || n.Peek("extends").Exists() || n.Peek("ports").IsList()
	}
	return !slices.ContainsFunc(doc.Children(), foreignKey) && slices.ContainsFunc(doc.Peek("services").Children(), isService)
}

// Read reads each service of a Compose file, whatever its profiles, and warns
// of what it had to leave out. A mistake fails doc.
func Read(doc yamldoc.Node, given *Variables) File {
	vars, err := given.forFile(doc.Source().File)
	doc.Abort(err)
	e := newExcerpt(doc, vars, true)
	if doc.Failed() {
		return File{}
	}
	project, err := load(doc.Source().File, e)
	if err != nil && e.otherFile.Line != 0 {
		warning := model.NotRead.At(e.otherFile, "the files that this one includes or extends cannot be read, so their ports are left out: %.300s", unsetName.ReplaceAllString(err.Error(), "variable $1 is not set"))
		e = newExcerpt(doc, vars, false)
		e.warnings = append(e.warnings, warning)
		project, err = load(doc.Source().File, e)
	}
	if err != nil {
		doc.Failf("not a valid Compose file: %.300v", err)
		return File{}
	}
	for _, name := range slices.Sorted(maps.Keys(project.Services)) {
		service, err := e.service(name, project.Services[name])
		if err != nil {
			doc.Abort(err)
			return File{}
		}
		e.services = append(e.services, service)
	}
	return e.File
}

// load has Compose's loader fill in variables, follow extends and include, and
// bring every port into the long syntax.
func load(file string, e *excerpt) (project *types.Project, err error) {
	// Without validation, the loader trusts the shape of the other files that it reads.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	content, err := yaml.Marshal(e.root)
	if err != nil {
		return nil, err
	}
	file, err = filepath.Abs(file)
	if err != nil {
		return nil, err
	}
	details := types.ConfigDetails{WorkingDir: filepath.Dir(file), Environment: e.vars.values, ConfigFiles: []types.ConfigFile{{Filename: file, Content: content}}}
	return loader.LoadWithContext(context.Background(), details, func(o *loader.Options) {
		o.SetProjectName("plan", true)
		o.Profiles = []string{"*"}
		o.Interpolate.Substitute = e.vars.substitute
		o.MaxNodeVisits = 2 * yamldoc.MaxNodes
		o.SkipValidation, o.SkipConsistencyCheck, o.SkipNormalization = true, true, true
		o.SkipResolveEnvironment, o.SkipResolveLabels = true, true
	})
}

// service turns a loaded service into the rules' input, with the lines that the excerpt has noted.
func (e *excerpt) service(name string, loaded types.ServiceConfig) (docker.Service, error) {
	places := cmp.Or(e.places[name], &servicePlaces{source: e.otherFile})
	s := docker.Service{Name: name, Source: places.source, NetworkMode: loaded.NetworkMode, Replicas: loaded.GetScale(), Labels: api.Labels(loaded.Labels)}
	if len(name) > api.MaxName {
		return s, s.Source.Errorf("the service's name is longer than the limit of %d characters", api.MaxName)
	}
	published, err := places.blocks(loaded.Ports, true)
	if err != nil {
		return s, err
	}
	var exposed []types.ServicePortConfig
	for _, text := range loaded.Expose {
		parsed, err := types.ParsePortConfig(text)
		if err != nil {
			return s, s.Source.Errorf("expose %.80q: %w", text, err)
		}
		exposed = append(exposed, parsed...)
	}
	unpublished, err := places.blocks(exposed, false)
	s.Ports = append(published, unpublished...)
	if len(s.Ports) > api.MaxClaimPorts {
		return s, s.Source.Errorf("%w", model.ErrTooManyPorts)
	}
	return s, err
}

// blocks puts ports in the file's order, and joins those that the loader has made of one span.
func (places *servicePlaces) blocks(loaded []types.ServicePortConfig, published bool) ([]docker.Port, error) {
	entryOf := func(p types.ServicePortConfig) entry { return places.entries[keyOf(p, published)] }
	slices.SortStableFunc(loaded, func(a, b types.ServicePortConfig) int {
		return cmp.Or(cmp.Compare(entryOf(a).position, entryOf(b).position), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Target, b.Target))
	})
	var all []docker.Port
	for i, config := range loaded {
		p, err := portOf(config, cmp.Or(entryOf(config).source, places.source), published)
		if err != nil {
			return nil, err
		}
		if i == 0 || entryOf(loaded[i-1]) != entryOf(config) || !all[len(all)-1].Extend(p) {
			all = append(all, p)
		}
	}
	return all, nil
}

func portOf(config types.ServicePortConfig, at yamldoc.Source, published bool) (docker.Port, error) {
	p := docker.Port{Name: config.Name, Source: at, Target: api.TargetPort(config.Target), Count: 1, Protocol: config.Protocol, Published: published}
	if p.Target == 0 {
		return p, at.Errorf("the port has no target; give the container's port")
	}
	if config.HostIP != "" {
		address, err := netip.ParseAddr(strings.Trim(config.HostIP, "[]"))
		if err != nil {
			return p, at.Errorf("host_ip %.60q is not an IP address", config.HostIP)
		}
		p.HostIP = address
	}
	if config.Published == "" || config.Published == "0" {
		return p, nil
	}
	spans, err := api.ParseSpans(config.Published)
	if err != nil || len(spans) != 1 {
		return p, at.Errorf("published %.60q is not a port, or a span such as 7000-7099", config.Published)
	}
	p.Host = spans[0]
	return p, nil
}
