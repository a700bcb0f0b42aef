package manifest

import (
	"bytes"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/compose-spec/compose-go/v2/consts"
	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/template"
	"github.com/compose-spec/compose-go/v2/types"

	"github.com/berth/berth/internal/yamldoc"
)

// Variables are the values that the user gives to the variables of Compose files.
type Variables struct {
	given types.Mapping
	used  map[string]bool
}

// NewVariables gathers values. A flag beats the environment, which beats a .env file.
func NewVariables(flags map[string]string, environ []string) *Variables {
	v := &Variables{given: types.NewMapping(environ), used: map[string]bool{}}
	maps.Copy(v.given, flags)
	return v
}

// Used reports whether a file has asked for the variable.
func (v *Variables) Used(name string) bool { return v.used[name] }

// fileVariables are those of one Compose file.
type fileVariables struct {
	values types.Mapping
	// fromFile marks those that a .env gives.
	fromFile, used map[string]bool
}

// envFilesVariable lists the files that Compose reads in place of .env.
const envFilesVariable = "COMPOSE_ENV_FILES"

// forFolder returns the variables of docker compose when it is run in a folder.
func (v *Variables) forFolder(dir string) (fileVariables, error) {
	vars := fileVariables{values: v.given, used: v.used}
	v.used[envFilesVariable], v.used[consts.ComposeDisableDefaultEnvFile] = true, true
	paths := strings.FieldsFunc(v.given[envFilesVariable], func(r rune) bool { return r == ',' })
	for _, path := range paths {
		if !isFile(path) {
			return vars, yamldoc.Source{File: path}.Errorf("%s names this file, which does not exist", envFilesVariable)
		}
	}
	vars, err := vars.over(paths...)
	if err != nil {
		return vars, err
	}
	// Like the environment's, these are not one folder's own.
	clear(vars.fromFile)
	return v.addDotEnv(vars, dir)
}

// addDotEnv adds a folder's .env, unless the environment tells Compose not to.
func (v *Variables) addDotEnv(vars fileVariables, dir string) (fileVariables, error) {
	if off, _ := strconv.ParseBool(v.given[consts.ComposeDisableDefaultEnvFile]); off || v.given[envFilesVariable] != "" {
		return vars, nil
	}
	return vars.over(filepath.Join(dir, ".env"))
}

// over adds the variables of files that are not set yet. A later file beats an earlier.
func (v fileVariables) over(paths ...string) (fileVariables, error) {
	vars := fileVariables{values: v.values, fromFile: map[string]bool{}, used: v.used}
	maps.Copy(vars.fromFile, v.fromFile)
	for _, path := range slices.Backward(paths) {
		if !isFile(path) { // a folder named .env is usually Python's
			continue
		}
		data, err := yamldoc.ReadFile(path)
		if err != nil {
			return vars, yamldoc.Source{File: path}.Errorf("%w", err)
		}
		text, err := yamldoc.Text(path, data)
		if err != nil {
			return vars, err
		}
		values, err := dotenv.ParseWithLookup(bytes.NewReader(text), v.values.Resolve)
		if err != nil {
			// The library's message would quote the line, which may hold a secret.
			at := yamldoc.Source{File: path}
			_, _ = fmt.Sscanf(err.Error(), "line %d:", &at.Line) // not each has one
			return vars, at.Errorf("not a valid .env file; write one NAME=VALUE on each line")
		}
		for name := range values {
			_, given := v.values[name]
			vars.fromFile[name] = vars.fromFile[name] || !given
		}
		vars.values = vars.values.Clone().Merge(values)
	}
	return vars, nil
}

// unsetMark stands around the name of a variable that is needed but not set.
const unsetMark = "-unset-"

// substitute is Compose's own, except that a variable which is not set and has
// no default leaves a mark, in place of an empty string or an error.
func (v fileVariables) substitute(text string, lookup template.Mapping) (string, error) {
	return template.Substitute(text, func(name string) (string, bool) {
		v.used[name] = true
		value, isSet := lookup(name)
		hasDefault := slices.ContainsFunc([]string{":-", "-", ":+", "+"}, func(operator string) bool { return strings.Contains(text, "${"+name+operator) })
		if isSet || hasDefault {
			return value, isSet
		}
		return unsetMark + name + unsetMark, true
	})
}

// expand returns text with its variables filled in, and the first that is needed but not set.
func (v fileVariables) expand(text string) (expanded, unset string, err error) {
	expanded, err = v.substitute(text, v.values.Resolve)
	_, rest, _ := strings.Cut(expanded, unsetMark)
	unset, _, _ = strings.Cut(rest, unsetMark)
	return expanded, unset, err
}
