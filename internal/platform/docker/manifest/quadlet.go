package manifest

import (
	"bytes"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"
	"github.com/coreos/go-systemd/v22/unit"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/yamldoc"
)

// IsQuadlet reports whether a file has the name of a unit of Podman's that can publish ports.
func IsQuadlet(name string) bool {
	return slices.Contains([]string{".container", ".pod", ".kube"}, filepath.Ext(name))
}

var (
	// filledAtStart matches systemd's variables and specifiers.
	filledAtStart = regexp.MustCompile(`[$%]`)
	networkOption = regexp.MustCompile(`(^|\s)(-p|-P|--publish|--net(work)?[= ]host)`)
	// pastaForward matches pasta's own options for forwarding, unless they are "none".
	pastaForward = regexp.MustCompile(`pasta:(\S*,)?(-t|-u|--tcp-ports|--udp-ports)[,=]?[^n,=]`)
	// quadletWord is a word of a value, in which quotes may hold spaces.
	quadletWord = regexp.MustCompile(`("[^"]*"|'[^']*'|\S)+`)
)

// setting is one of a quadlet's, with its place.
type setting struct {
	key, value string
	source     yamldoc.Source
}

// ReadQuadlet reads a quadlet, and the drop-ins in the folder of its name. It returns their paths too.
func ReadQuadlet(name string, text []byte) (w model.Workload, dropIns []string, err error) {
	all, err := readSettings(name, text)
	entries, _ := os.ReadDir(name + ".d") // most have none
	for _, entry := range entries {
		if path := filepath.Join(name+".d", entry.Name()); err == nil && filepath.Ext(path) == ".conf" && isFile(path) {
			var more []setting
			if text, err = yamldoc.ReadFile(path); err == nil {
				more, err = readSettings(path, text)
			}
			all, dropIns = append(all, more...), append(dropIns, path)
		}
	}
	if err != nil {
		return w, nil, err
	}
	q := quadlet{Service: docker.Service{Name: strings.TrimSuffix(filepath.Base(name), filepath.Ext(name)), Source: yamldoc.Source{File: name, Line: 1}, Replicas: 1, ExposeKey: "ExposeHostPort", Labels: api.Labels{}}}
	for _, s := range all {
		if err := q.take(s); err != nil {
			return w, nil, err
		}
	}
	if q.Ports = append(q.Ports, q.exposed...); len(q.Ports) > api.MaxClaimPorts {
		return w, nil, q.Source.Errorf("%w", model.ErrTooManyPorts)
	}
	w = q.Workload()
	w.Findings = append(w.Findings, q.warnings...)
	return w, dropIns, nil
}

// readSettings returns those for Podman.
func readSettings(name string, data []byte) (all []setting, err error) {
	text, err := yamldoc.Text(name, data)
	if err != nil {
		return nil, err
	}
	options, err := unit.DeserializeOptions(bytes.NewReader(text))
	if err != nil {
		return nil, yamldoc.Source{File: name}.Errorf("not a valid unit file: %.200v", err)
	}
	// The library keeps no lines, but it keeps the order.
	lines, line := strings.Split(string(text), "\n"), 0
	for _, o := range options {
		line += 1 + slices.IndexFunc(lines[line:], func(l string) bool {
			key, _, _ := strings.Cut(l, "=")
			return strings.TrimSpace(key) == o.Name
		})
		if slices.Contains([]string{"Container", "Pod", "Kube"}, o.Section) {
			all = append(all, setting{o.Name, strings.TrimSpace(strings.ReplaceAll(o.Value, "\\\n", " ")), yamldoc.Source{File: name, Line: line}})
		}
	}
	return all, nil
}

type quadlet struct {
	docker.Service
	exposed  []docker.Port
	warnings []model.Finding
}

func (q *quadlet) take(s setting) (err error) {
	switch s.key {
	case "PublishPort":
		q.Ports, err = q.addPorts(q.Ports, s, true)
	case "ExposeHostPort":
		q.exposed, err = q.addPorts(q.exposed, s, false)
	case "Network":
		if mode := s.value; mode == "host" || mode == "none" || mode == "" {
			q.NetworkMode = mode
		} else if pastaForward.MatchString(mode) {
			q.warnings = append(q.warnings, model.NotRead.At(s.source, "ports in pasta's options are not read; write PublishPort"))
		}
	case "Label":
		for _, label := range quadletWord.FindAllString(s.value, -1) {
			if key, value, _ := strings.Cut(strings.NewReplacer(`"`, "", "'", "").Replace(label), "="); docker.IsAllowLabel(key) {
				q.Labels[key] = value
			}
		}
	case "PodmanArgs":
		if networkOption.MatchString(s.value) || pastaForward.MatchString(s.value) {
			q.warnings = append(q.warnings, model.NotRead.At(s.source, "ports in PodmanArgs are not read; write PublishPort or Network"))
		}
	}
	return err
}

func (q *quadlet) addPorts(have []docker.Port, s setting, published bool) ([]docker.Port, error) {
	switch {
	case s.value == "":
		return nil, nil
	case filledAtStart.MatchString(s.value):
		q.warnings = append(q.warnings, model.NotRead.At(s.source, "systemd fills in %.80q at the start, so it is left out; write the number", s.value))
		return have, nil
	case len(have) > api.MaxClaimPorts:
		return nil, s.source.Errorf("%w", model.ErrTooManyPorts)
	}
	parsed, err := types.ParsePortConfig(strings.Trim(s.value, `"`))
	if err != nil {
		return nil, s.source.Errorf("%s %.80q: %.200v; write [[IP:]HOST:]CONTAINER[/PROTOCOL]", s.key, s.value, err)
	}
	blocks, err := (&servicePlaces{source: s.source}).blocks(parsed, published, false)
	return append(have, blocks...), err
}
